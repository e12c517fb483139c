"""Saves everything that training depends on, so that another process can carry on bit for bit."""

from __future__ import annotations

from pathlib import Path

import torch

from convcheck.train.set_up import SetUp


def save(parts: SetUp, path: Path) -> None:
    state = {
        "model": parts.bare.state_dict(),
        "master_weights": parts.level.masters(),
        "optimizer": parts.optimizer.state_dict(),
        "scheduler": parts.scheduler.state_dict() if parts.scheduler else None,
        "scaler": parts.scaler.state_dict(),
    }
    torch.save(state, path)


def restore(parts: SetUp, path: Path, forget: str | None) -> None:
    state = torch.load(path, weights_only=True)
    parts.bare.load_state_dict(state["model"])
    # The masters come before the optimizer, which casts its state to the dtype of the tensors that it holds.
    for master, saved in zip(parts.level.masters(), state["master_weights"], strict=True):
        if forget != "master_weights":
            master.copy_(saved)
    for name, part in (("optimizer", parts.optimizer), ("scheduler", parts.scheduler), ("scaler", parts.scaler)):
        if part is not None and name != forget:
            part.load_state_dict(state[name])
