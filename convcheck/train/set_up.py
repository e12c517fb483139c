"""Performs a case's set-up steps in the order given, with whatever consequences that order has."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from convcheck.suite.schema import Training
from convcheck.train import compilers, float8, optimizers, scaling, sharding
from convcheck.train.precision import DTYPES, LEVELS, Level

APEX_ORDER = "device, optimizer, precision, scheduler, ddp"


class Refused(Exception):
    """apex would not accept this order."""


class SetUp:
    def __init__(self, training: Training, model: nn.Module, device: torch.device) -> None:
        self._training, self._options, self._device = training, training.options, device
        self.bare = model
        self.model = model
        """The model as it is called: wrapped by DDP and the compiler."""
        self._has_policy = bool(self._options.shard) and self._options.resolved_level == "O2"
        level = Level if self._has_policy else LEVELS[self._options.resolved_level]
        self.level = level(DTYPES[self._options.precision])
        self.scaler = scaling.build(self._options, device.type)
        self.scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._ddp: DistributedDataParallel | None = None
        done: list[str] = []
        for step in self._options.resolved_order:
            if self._options.apex_rules and (objection := _apex_objection(step, done)):
                raise Refused(f"apex refuses the order {', '.join(self._options.resolved_order)}: {objection}.")
            getattr(self, f"_{step}_step")()
            done.append(step)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        assert self._optimizer is not None  # the suite reader demands one in every order
        return self._optimizer

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        if self._options.shard:
            self.bare.set_requires_gradient_sync(not more_to_come)  # type: ignore[operator]
        return self._ddp.no_sync() if self._ddp and more_to_come else nullcontext()

    def _device_step(self) -> None:
        layout = torch.channels_last if self._options.channels_last else torch.preserve_format
        self.model.to(self._device, memory_format=layout)  # type: ignore[call-overload]

    def _optimizer_step(self) -> None:
        self._optimizer = optimizers.build(self._training.recipe, self.model, self._options.optimizer_kernel)

    def _precision_step(self) -> None:
        self.level.initialize(self.model, self._optimizer)
        if self._options.precision == "fp8":
            float8.convert(self.model, self._options.plant.fp8_scale)

    def _scheduler_step(self) -> None:
        self.scheduler = optimizers.schedule(self._training.recipe, self._training.steps, self.optimizer)

    def _ddp_step(self) -> None:
        self.model = self._ddp = DistributedDataParallel(self.model)

    def _shard_step(self) -> None:
        """At O2 its policy casts what it gathers, and the fp32 shards are the masters."""
        sharding.shard(self.bare, self._device, self.level.dtype if self._has_policy else None)

    def _compile_step(self) -> None:
        self.model = compilers.compiled(self.model, self._options, self._device)

    def _load_step(self) -> None:
        """As loading a checkpoint with `assign=True` does: the same values, in new parameters."""
        self.bare.load_state_dict({name: x.clone() for name, x in self.bare.state_dict().items()}, assign=True)

    def _half_step(self) -> None:
        self.model.to(self.level.dtype)


def _apex_objection(step: str, done: list[str]) -> str | None:
    if step == "optimizer" and "precision" in done:
        return "an optimizer built after precision set-up (amp.initialize) has not been through it"
    if step != "precision":
        return None
    objections = {
        "precision set-up (amp.initialize) may run only once": "precision" in done,
        "the model is already wrapped in DDP, which must come after precision set-up (amp.initialize)": "ddp" in done,
        "the model is already in half precision; precision set-up (amp.initialize) does the casting": "half" in done,
        "the model must be on its device before precision set-up (amp.initialize)": "device" not in done,
    }
    return next((objection for objection, applies in objections.items() if applies), None)
