"""Whether updates to master weights reach the half-precision parameters that the model computes with."""

from __future__ import annotations

import torch

from convcheck.observe.listener import Update
from convcheck.observe.measure import later, relative_error
from convcheck.observe.probes.base import Probe
from convcheck.trace.events import Masters


class MasterWeights(Probe):
    name = "masters"

    def update_begins(self, update: Update) -> None:
        if not self.is_due(update.step):
            return
        masters = {
            name: x for name, x in update.trained.items() if x.parameter is not None and x.parameter is not x.held
        }
        if masters:
            with self.running(update.step):
                apart = {name: later(_apart(x.copy_of_master, x.value)) for name, x in masters.items()}
                self.emit(Masters(step=update.step, apart=apart))
            self.done(update.step)


def _apart(copy: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
    return relative_error(copy, master.reshape(-1).to(copy))
