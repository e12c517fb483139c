"""The base class of interventions."""

from __future__ import annotations

from typing import Any

from convcheck.observe.listener import Listener, Update
from convcheck.observe.recording.pending import PendingStep


class Intervention(Listener):
    """Changes nothing by default. A subclass overrides these methods, or any of `Listener`'s callbacks."""

    allows_compiling = True

    def install(self) -> None:
        """Called once, before the program runs."""

    def adjust_grad_outputs(self, roots: list[Any], seeds: list[Any], pending: PendingStep) -> list[Any]:
        """Return the gradients that the program's backward starts from. None stands for 1."""
        return seeds

    def adjust_clip_limit(self, limit: float) -> float:
        """Return the limit to use where the program clips its gradients at `limit`."""
        return limit

    def prepare_update(self, update: Update) -> None:
        """Called before the gradients are measured, so the trace shows any change made to them here."""

    def cancel_update(self, update: Update) -> bool:
        """Cancel the update if required, and return whether it was. This is called after the gradients are measured."""
        return False
