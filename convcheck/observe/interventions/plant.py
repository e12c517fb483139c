"""Injects the faults of a case's `plant:` key into any program. The trace shows only their effects."""

from __future__ import annotations

import sys
from typing import Any

import torch

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.listener import Update
from convcheck.observe.model import parameter_names
from convcheck.observe.recording.trained import unwrap_optimizer
from convcheck.observe.shards import rank_and_world


class Plant(Intervention):
    def __init__(self, faults: dict[str, Any]) -> None:
        self._faults = faults
        self._rates: list[Any] = []
        self._frozen: dict[str, torch.Tensor] = {}
        self._before: dict[str, torch.Tensor] = {}

    def prepare_update(self, update: Update) -> None:
        factor = self._faults.get("gradient", 1.0)
        rank, world = rank_and_world()
        if rank == world - 1 and world > 1:
            factor *= self._faults.get("rank_gradient", 1.0)
        if factor != 1.0:
            for entry in update.trained.values():
                if entry.gradient is not None:
                    entry.gradient.mul_(factor)

    def update_begins(self, update: Update) -> None:
        optimizer, trained, step = update.optimizer, update.trained, update.step
        if "learning_rate" in self._faults and "lr" not in optimizer.param_groups[0]:  # a manual update has no `lr`
            self._before = {name: x.value.clone() for name, x in trained.items()}
        elif "learning_rate" in self._faults:
            self._rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * self._faults["learning_rate"]
        if part := self._faults.get("freeze"):
            self._frozen = {name: x.value.clone() for name, x in trained.items() if f"{name}.".startswith(f"{part}.")}
            if step == 1 and not self._frozen and not _names_any_parameter(part):  # another optimizer may train it
                examples = ", ".join(list(trained)[:5])
                sys.exit(f"plant: no trained tensor is called {part!r}. The trained tensors include {examples}.")
        if step == self._faults.get("lose_state_at"):
            unwrap_optimizer(optimizer).state.clear()

    def update_ends(self, update: Update) -> None:
        for group, rate in zip(update.optimizer.param_groups, self._rates, strict=False):
            group["lr"] = rate
        for name, before in self._before.items():
            update.trained[name].value.lerp_(before, 1 - self._faults["learning_rate"])
        for name, value in self._frozen.items():
            update.trained[name].value.copy_(value)


def _names_any_parameter(part: str) -> bool:
    return any(f"{name}.".startswith(f"{part}.") or part.endswith(f".{name}") for name in parameter_names().values())
