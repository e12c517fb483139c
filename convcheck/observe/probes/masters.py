"""Whether updates to master weights reach the half-precision parameters that the model computes with."""

from __future__ import annotations

from convcheck.observe.listener import Update
from convcheck.observe.measure import later, relative_error
from convcheck.observe.probes.base import Probe
from convcheck.trace.events import Masters


class MasterWeights(Probe):
    name = "masters"

    def update_begins(self, update: Update) -> None:
        if not self.is_due(update.step):
            return
        pairs = [(name, x.parameter, x) for name, x in update.trained.items() if x.parameter is not None]
        if pairs := [(name, half, x) for name, half, x in pairs if half is not x.held]:
            with self.running(update.step):
                apart = {
                    name: later(relative_error(half.detach().reshape(-1), x.value.reshape(-1).to(half)))
                    for name, half, x in pairs
                }
                self.emit(Masters(step=update.step, apart=apart))
            self.done(update.step)
