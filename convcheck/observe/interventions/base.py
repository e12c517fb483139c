"""What all interventions share."""

from __future__ import annotations

from typing import Any

from convcheck.observe.listener import Listener, Update
from convcheck.observe.recording.pending import PendingStep


class Intervention(Listener):
    """It changes nothing. A subclass overrides what it changes, here or among a Listener's moments."""

    allows_compiling = True

    def install(self) -> None:
        """Before the program runs."""

    def seeds(self, roots: list[Any], seeds: list[Any], pending: PendingStep) -> list[Any]:
        """The gradients that the program's backward starts from. None stands for 1."""
        return seeds

    def clip_limit(self, limit: float) -> float:
        """Of each call by which the program clips."""
        return limit

    def prepare(self, update: Update) -> None:
        """Before the gradients are measured."""

    def suppresses(self, update: Update) -> bool:
        """After they are measured. Returns whether it has kept the step from being taken."""
        return False
