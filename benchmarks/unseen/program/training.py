"""What the programs share: the command line, small data sets and a plain mixed-precision loop."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

STEPS = 40
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Run:
    dtype: torch.dtype
    fault: bool

    def autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast("cpu", enabled=False)
        return torch.autocast("cpu", self.dtype)

    def new_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler("cpu", enabled=self.dtype == torch.float16)


def start() -> Run:
    """Reads the command line and seeds torch."""
    parser = argparse.ArgumentParser()
    parser.add_argument("precision", choices=DTYPES)
    parser.add_argument("--fault", action="store_true", help="train as the code did before its fix")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return Run(DTYPES[arguments.precision], arguments.fault)


def digits() -> Batch:
    """Flat 8x8 images with pixels in [0, 1], and their classes."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def batches(data: Batch, size: int, count: int = STEPS) -> Iterator[Batch]:
    """Whole batches, shuffled afresh in each epoch."""
    inputs, targets = data
    generator = torch.Generator().manual_seed(1)
    order: list[Tensor] = []
    while len(order) < count:
        order += torch.randperm(len(inputs), generator=generator).split(size)[: len(inputs) // size]
    for rows in order[:count]:
        yield inputs[rows], targets[rows]


def sentences(size: int, length: int, vocabulary: int) -> Iterator[Batch]:
    """Tokens and their successors, from a chain that follows a fixed rule four times in five."""
    generator = torch.Generator().manual_seed(1)
    successor = torch.randperm(vocabulary, generator=generator)
    for _ in range(STEPS):
        tokens = torch.randint(vocabulary, (size, length + 1), generator=generator)
        follows = torch.rand(size, length, generator=generator) < 0.8
        for at in range(length):
            tokens[:, at + 1] = torch.where(follows[:, at], successor[tokens[:, at]], tokens[:, at + 1])
        yield tokens[:, :-1], tokens[:, 1:]


def update(loss: Tensor, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def show(step: int, loss: Tensor) -> None:
    print(f"step {step} loss {loss.item():.5f}")


def fit(
    run: Run, optimizer: torch.optim.Optimizer, data: Iterable[Batch], loss_of: Callable[[Tensor, Tensor], Tensor]
) -> None:
    scaler = run.new_scaler()
    for step, (inputs, targets) in enumerate(data, 1):
        with run.autocast():
            loss = loss_of(inputs, targets)
        update(loss, optimizer, scaler)
        show(step, loss)
