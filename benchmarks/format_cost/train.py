"""The training loop of every program: Adam, a cosine schedule, autocast, and a GradScaler for fp16."""

from __future__ import annotations

import argparse
import importlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.format_cost.task import Task

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build(name: str, seed: int, checkpoint: Path | None = None) -> Task:
    program = importlib.import_module(f"benchmarks.format_cost.programs.{name}")
    torch.manual_seed(seed)
    task: Task = program.task()
    if checkpoint:
        task.model.load_state_dict(torch.load(checkpoint))
    return task


def train(task: Task, precision: str, lr_factor: float = 1.0) -> Iterator[float]:
    """Yield the loss of each step."""
    optimizer = torch.optim.Adam(task.model.parameters(), task.lr * lr_factor)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, enabled=precision == "fp16")
    for _ in range(task.steps):
        batch = task.batch()
        with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
            loss = task.loss(*batch)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:  # the step was not skipped
            schedule.step()
        yield loss.item()


def pretrain(name: str, checkpoint: Path) -> None:
    """Train in fp32 at ten times the program's learning rate, and save the weights."""
    task = build(name, seed=100)
    for _ in train(task, "fp32", lr_factor=10):
        pass
    with torch.no_grad():
        task.after_pretraining()
    torch.save(task.model.state_dict(), checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.format_cost.train", description=__doc__)
    parser.add_argument("name", help="a module of benchmarks/format_cost/programs")
    parser.add_argument("precision", choices=DTYPES)
    parser.add_argument("--checkpoint", type=Path, help="start from these weights")
    parser.add_argument("--steps", type=int, help="stop after this many steps of the schedule")
    options = parser.parse_args()
    losses = train(build(options.name, 0, options.checkpoint), options.precision)
    for step, loss in enumerate(itertools.islice(losses, options.steps), 1):
        print(f"step {step} loss {loss:.6g}")


if __name__ == "__main__":
    main()
