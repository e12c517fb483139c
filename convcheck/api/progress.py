"""How long work tells its caller where it stands. The base class listens to nothing."""

from __future__ import annotations

from pathlib import Path

from convcheck.results import CaseResult


class Progress:
    def recording(self, suite: str, runs: int) -> None:
        """A baseline is about to be recorded, in that many runs."""

    def recorded_one(self, suite: str) -> None:
        """May come from any thread."""

    def planned(self, suite: str, case: str, steps: int, cost: float, folder: Path) -> None:
        """The case's trace will grow in the folder."""

    def finished(self, suite: str, result: CaseResult) -> None:
        pass

    def tick(self) -> None:
        """Comes a few times a second while cases run."""
