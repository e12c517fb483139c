"""A twin's noise does not reach a compiler's own kernels. Starting weights that are rounded otherwise do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from convcheck.numerics.twins import Twin
from convcheck.observe.interventions.base import Intervention


class CompiledTwin(Intervention):
    def __init__(self, twin: Twin) -> None:
        self._twin = twin
        self._compiled = self._started = False

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        self._compiled = True

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._compiled and step == 1 and not self._started:
            for parameter in model.parameters():
                parameter.data.copy_(self._twin.round(parameter.detach()))
        self._started = True
