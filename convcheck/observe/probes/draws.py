"""Whether the program's first forward draws random numbers, as dropout does."""

from __future__ import annotations

from torch import nn

from convcheck.observe.listener import Backward
from convcheck.observe.numerics.generators import RngState
from convcheck.observe.probes.base import Probe
from convcheck.trace.events import Random


class RandomDraws(Probe):
    name = "draws"
    _before: RngState | None = None
    _past_first_forward = False

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._before is None and not self._past_first_forward:
            self._before = RngState.now()

    def backward_begins(self, backward: Backward) -> None:
        if self._before:
            self.emit(Random(drew=self._before.has_advanced()))
        self._before, self._past_first_forward = None, True
