"""The origin of an inf or a NaN. It is looked for only after a failure, in a disposable rerun up to that step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from convcheck.observe.listener import Update
from convcheck.observe.probes.base import Probe
from convcheck.observe.shards import local_tensor

if TYPE_CHECKING:
    from convcheck.observe.non_finite_tracer import NonFiniteTracer


class NonFiniteOrigin(Probe):
    name = "origin"
    _tracer: NonFiniteTracer | None = None

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if step == self.plan.origin_step and self._tracer is None and self.is_possible(step):
            # Imported only now, since it is built on names that a release of torch may drop.
            from convcheck.observe.non_finite_tracer import NonFiniteTracer

            self._tracer = NonFiniteTracer(step, self.emit)
            self._tracer.__enter__()

    def module_entered(self, module: nn.Module) -> None:
        if self._tracer:
            self._tracer.entering(module)

    def module_left(self) -> None:
        if self._tracer:
            self._tracer.leaving()

    def update_begins(self, update: Update) -> None:
        if self._tracer:
            self._tracer.in_optimizer({id(local_tensor(entry.held)): name for name, entry in update.trained.items()})

    def step_ends(self, step: int) -> None:
        if self._tracer:
            self._tracer.finish()
