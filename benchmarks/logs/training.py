"""Trains three small tasks, and logs their losses in the ways that users commonly do."""

import argparse
import inspect
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

STEPS, EVALUATE_EVERY = 2000, 100
HEALTHY = ("fp32", "bf16")
FAULTS = {
    "bf16_weights": "Weights in bf16, with no fp32 copy",
    "underflow": "Gradients underflow fp16",
    "low_rate": "The rate is a quarter of what it should be",
    "uncleared": "Gradients are never cleared",
    "bad_resume": "A resume at half time scrambles a tenth of the labels",
    "diverges": "The rate jumps a hundredfold at half time",
}


@cache
def _digits():
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(digits.data, dtype=torch.float32)[order] / 16, torch.tensor(digits.target)[order]


@cache
def _text():
    """Return windows of eight characters from argparse's source, and the character after each."""
    codes = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore")))
    windows = codes.unfold(0, 9, 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[:, :8], windows[:, 8]


@dataclass(frozen=True)
class Task:
    logs_every: int
    is_averaged: bool
    """Whether a logged loss is the mean since the previous entry, as in Hugging Face's Trainer."""
    rate: float


TASKS = {"classifier": Task(1, False, 1e-3), "autoencoder": Task(10, False, 2e-3), "language": Task(20, True, 2e-3)}


def _set_up(task):
    if task == "language":
        layers = [nn.Embedding(128, 8), nn.Flatten(), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 128)]
        return nn.Sequential(*layers), *_text(), F.cross_entropy
    images, labels = _digits()
    if task == "autoencoder":
        layers = [nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 12), nn.Tanh(), nn.Linear(12, 64)]
        return nn.Sequential(*layers), images, images, F.mse_loss
    layers = [nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)]
    return nn.Sequential(*layers), images, labels, F.cross_entropy


def train(name: str, variant: str, seed: int, path: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task, (model, inputs, targets, criterion) = TASKS[name], _set_up(name)
    if variant == "bf16_weights":
        model.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), task.rate, eps=1e-12, fused=True)

    def loss_of(rows, scrambled=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=variant.startswith("bf16")):
            output = model(inputs[rows])
        if variant == "underflow" and output.requires_grad:  # as with a batch 4096 times as large, and no loss scale
            output.register_hook(lambda gradient: (gradient / 4096).half().float() * 4096)
        wanted = targets[rows]
        if scrambled:
            wanted = torch.cat([wanted[:6].roll(1, 0), wanted[6:]])
        return criterion(output.float(), wanted)

    lines, since = ["step,loss,val_loss"], []
    for step, rows in enumerate(torch.randint(400, len(inputs), (STEPS, 64)), 1):
        late = step > STEPS // 2
        rate = task.rate * min(step / 50, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
        factor = {"low_rate": 0.25, "diverges": 100 if late else 1}.get(variant, 1)
        optimizer.param_groups[0]["lr"] = rate * factor
        if variant != "uncleared":
            optimizer.zero_grad()
        loss = loss_of(rows, variant == "bad_resume" and late)
        loss.backward()
        optimizer.step()
        since.append(loss.item())
        if step % task.logs_every == 0:
            held_out = ""
            if step % EVALUATE_EVERY == 0:
                model.eval()
                with torch.no_grad():
                    held_out = loss_of(slice(400)).item()
                model.train()
            lines.append(f"{step},{sum(since) / len(since) if task.is_averaged else since[-1]},{held_out}")
            since = []
    path.write_text("\n".join(lines) + "\n")
