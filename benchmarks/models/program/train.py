"""Trains a small library model: `python train.py images:resnet --precision bf16`."""

from __future__ import annotations

import argparse
import importlib

import torch
from task import Batch, Task

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
EVALUATE_EVERY = 5


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", metavar="MODULE:FUNCTION")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    return parser.parse_args()


def make_optimizer(task: Task) -> torch.optim.Optimizer:
    parameters = [p for p in task.model.parameters() if p.requires_grad]
    if task.optimizer == "sgd":
        return torch.optim.SGD(parameters, task.rate, momentum=0.9, weight_decay=1e-4)
    return torch.optim.AdamW(parameters, task.rate)


def train(task: Task, steps: int, precision: str, device: str) -> None:
    def draw() -> Batch:
        return {name: value.to(device) for name, value in task.draw().items()}

    model = task.model.to(device).train()
    optimizer = make_optimizer(task)
    autocast = torch.autocast(device, DTYPES[precision], enabled=precision != "fp32")
    scaler = torch.amp.GradScaler(device, task.first_scale, enabled=precision == "fp16")
    held_out = draw()

    for step in range(1, steps + 1):
        batch = draw()
        optimizer.zero_grad()
        with autocast:
            loss = task.loss(model, batch)
        scaler.scale(loss).backward()
        if task.clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        scaler.step(optimizer)
        scaler.update()
        print(f"step {step} loss {loss.item():.6f} scale {scaler.get_scale():g}")

        if task.evaluates and step % EVALUATE_EVERY == 0:
            model.eval()
            with torch.no_grad(), autocast:
                print(f"held-out loss {task.loss(model, held_out).item():.6f}")
            model.train()


if __name__ == "__main__":
    options = parse()
    module, function = options.task.split(":")
    torch.manual_seed(options.seed)
    train(getattr(importlib.import_module(module), function)(), options.steps, options.precision, options.device)
