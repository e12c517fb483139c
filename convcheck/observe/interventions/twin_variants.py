"""Variants of a twin, for cases in which rounding noise in matmuls alone does not model the format."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.core.formats import FORMATS
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.listener import Update
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.tensors import is_float


class ExactSetUp(Intervention):
    """Leaves the matmuls that prepare the data or the initial weights exact, as mixed precision does.

    Rounding them would give each twin other labels or weights, which could then not be compared with the case's.
    """

    def __init__(self, twin: Twin) -> None:
        self._twin = twin

    def install(self) -> None:
        self._twin.in_set_up = True

    def optimizer_built(self) -> None:
        self._twin.in_set_up = False

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        self._twin.in_set_up = False

    def module_entered(self, module: nn.Module) -> None:
        if self._twin.in_set_up and next(module.parameters(), None) is not None:  # a transform has no parameters
            self._twin.in_set_up = False


class CompiledTwin(Intervention):
    """Rounds the initial weights of a compiled model, because a twin's noise does not reach generated kernels."""

    def __init__(self, twin: Twin) -> None:
        self._twin = twin
        self._compiled = self._started = False

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        self._compiled = True

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._compiled and step == 1 and not self._started:
            _round_initial_weights(model, self._twin.round)
        self._started = True


class Fp32Twin(Intervention):
    """Rounds only in the first steps. The run then follows a slightly different trajectory in plain fp32."""

    def __init__(self, twin: Twin, until: int) -> None:
        self._twin, self._until = twin, until

    def step_ends(self, step: int) -> None:
        if step >= self._until:
            self._twin.stop()


class WeightsOnGrid(Intervention):
    """Models half-precision weights with fp32 masters that were initialised from them.

    When every master is exactly representable in the format, updates of equal size all round in the same direction.
    Adam's first updates have equal size, so in the model they all come out too large, too small, or as zero.
    """

    def __init__(self, number_format: str) -> None:
        self._dtype = getattr(torch, FORMATS[number_format].dtype)
        self._started: Any = WeakIdKeyDictionary()
        self._remainders: dict[tuple[int, str], torch.Tensor] = {}
        """For each weight, its master minus the rounded value that the model holds."""
        self._stepped: Update | None = None

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if step == 1 and model not in self._started:
            self._started[model] = True
            _round_initial_weights(model, self._round)

    def prepare_update(self, update: Update) -> None:
        for name, entry in update.trained.items():
            if (remainder := self._remainders.pop((update.index, name), None)) is not None:
                entry.value.data.add_(remainder)

    def update_ends(self, update: Update) -> None:
        self._stepped = update

    def step_ends(self, step: int) -> None:
        update, self._stepped = self._stepped, None
        if update is None:
            return
        for name, entry in update.trained.items():
            rounded = self._round(entry.value)
            self._remainders[update.index, name] = entry.value - rounded
            entry.value.data.copy_(rounded)

    def _round(self, weights: torch.Tensor) -> torch.Tensor:
        return weights.to(self._dtype).to(weights.dtype) if weights.dtype == torch.float32 else weights


class OtherWeights(Intervention):
    """Adds noise the size of a fresh initialisation to each weight matrix, before its module first runs.

    Noise in proportion to the weights would not do, because a policy's last layer starts near zero.
    """

    def __init__(self) -> None:
        self._changed: Any = WeakIdKeyDictionary()
        self._generator = torch.Generator().manual_seed(0)

    def module_entered(self, module: nn.Module) -> None:
        if module in self._changed:
            return
        for part in [x for x in module.modules() if x not in self._changed]:
            self._changed[part] = True
            for weights in (x for x in part.parameters(recurse=False) if is_float(x) and x.ndim > 1):
                noise = torch.randn(weights.shape, generator=self._generator, device="cpu")
                weights.data.add_(noise.to(weights), alpha=1 / math.sqrt(weights.shape[1:].numel()))


class OtherDraws(Intervention):
    """Seeds the global generators anew when a model first runs, which is after it has been initialised."""

    def __init__(self, index: int) -> None:
        self._offset, self._is_done = index + 1, False

    def module_entered(self, module: nn.Module) -> None:
        if self._is_done or next(module.parameters(), None) is None:
            return
        self._is_done = True
        # Each seed is drawn from its own generator, so that ranks share their draws only if they did before.
        torch.manual_seed(int(torch.randint(2**31, (), device="cpu")) + self._offset)
        random.seed(random.getrandbits(31) + self._offset)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(numpy_random.randint(2**31 - 1) + self._offset)


def _round_initial_weights(model: nn.Module, rounded: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            parameter.data.copy_(rounded(parameter.detach()))
