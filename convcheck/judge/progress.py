"""How long work tells its caller where it stands. The base class listens to nothing."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convcheck.core.findings import Finding
    from convcheck.core.results import CaseResult


class Progress:
    def remark(self, words: str) -> None:
        """What has been decided so far."""

    def recording(self, suite: str, runs: int) -> None:
        """A baseline is about to be recorded, in that many runs."""

    def making_twins(self, suite: str, number_format: str, runs: int) -> None:
        """A case needs twins that the baseline lacks. May come from any thread."""

    def recorded_one(self, suite: str) -> None:
        """May come from any thread."""

    def planned(self, suite: str, case: str, steps: int, cost: float, folder: Path) -> None:
        """The case's trace will grow in the folder."""

    def found(self, suite: str, case: str, findings: list[Finding]) -> None:
        """What is known of a case before its twins are made. May come from any thread."""

    def finished(self, suite: str, result: CaseResult) -> None:
        pass

    def tick(self) -> None:
        """Comes a few times a second while cases run."""
