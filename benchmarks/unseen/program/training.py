"""What the programs share: the command line, small data sets and a plain mixed-precision loop."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

STEPS = int(os.environ.get("TRAINING_STEPS", "40"))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Run:
    dtype: torch.dtype
    fault: bool
    fp8: bool
    """Whether the layers that can multiply in fp8 do so. The rest run in `dtype`."""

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
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    return Run(DTYPES[arguments.precision], arguments.fault, arguments.precision == "fp8")


def digits() -> Batch:
    """Flat 8x8 images with pixels in [0, 1], and their classes."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def clusters(samples: int) -> Batch:
    """Points with 32 features and their classes. Each of ten classes has two clusters, and the clusters overlap."""
    generator = torch.Generator().manual_seed(1)
    centres = 0.6 * torch.randn(20, 32, generator=generator)
    cluster = torch.randint(20, (samples,), generator=generator)
    return centres[cluster] + torch.randn(samples, 32, generator=generator), cluster % 10


def regression(samples: int, features: int, outputs: int, signal: float = 1.0, noise: float = 0.5) -> Batch:
    """Targets that are a linear map of the inputs plus noise. `signal` and `noise` are the deviations of the two."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(samples, features, generator=generator)
    weights = torch.randn(features, outputs, generator=generator) * signal / features**0.5
    return inputs, inputs @ weights + noise * torch.randn(samples, outputs, generator=generator)


def split(data: Batch, size: int) -> tuple[list[Batch], Batch]:
    """A batch of new samples for each step, and the remaining samples to hold out."""
    inputs, targets = data
    used = STEPS * size
    training = zip(inputs[:used].split(size), targets[:used].split(size), strict=True)
    return list(training), (inputs[used:], targets[used:])


def batches(data: Batch, size: int, count: int = STEPS) -> Iterator[Batch]:
    """Whole batches, shuffled afresh in each epoch."""
    inputs, targets = data
    generator = torch.Generator().manual_seed(1)
    order: list[Tensor] = []
    while len(order) < count:
        order += torch.randperm(len(inputs), generator=generator).split(size)[: len(inputs) // size]
    for rows in order[:count]:
        yield inputs[rows], targets[rows]


def chain(successor: Tensor, size: int, length: int, regularity: float, generator: torch.Generator) -> Batch:
    tokens = torch.randint(len(successor), (size, length + 1), generator=generator)
    follows = torch.rand(size, length, generator=generator) < regularity
    for at in range(length):
        tokens[:, at + 1] = torch.where(follows[:, at], successor[tokens[:, at]], tokens[:, at + 1])
    return tokens[:, :-1], tokens[:, 1:]


def sentences(size: int, length: int, vocabulary: int) -> Iterator[Batch]:
    """Tokens and their successors, from a chain that follows a fixed rule four times in five."""
    generator = torch.Generator().manual_seed(1)
    successor = torch.randperm(vocabulary, generator=generator)
    for _ in range(STEPS):
        yield chain(successor, size, length, 0.8, generator)


def text(samples: int, length: int, vocabulary: int, regularity: float = 0.8) -> Batch:
    """Tokens and their successors, from a chain that follows a fixed rule with probability `regularity`."""
    generator = torch.Generator().manual_seed(1)
    return chain(torch.randperm(vocabulary, generator=generator), samples, length, regularity, generator)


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


def evaluate(run: Run, held_out: Batch, loss_of: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Prints the figure by which harm is measured. convcheck stops a program before it gets here."""
    with torch.no_grad(), run.autocast():
        print(f"held-out loss {loss_of(*held_out).item():.6g}")


def fit_and_evaluate(
    run: Run,
    model: torch.nn.Module,
    criterion: Callable[[Tensor, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    data: Iterable[Batch],
    held_out: Batch,
) -> None:
    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return criterion(model(inputs), targets)

    fit(run, optimizer, data, loss_of)
    evaluate(run, held_out, loss_of)
