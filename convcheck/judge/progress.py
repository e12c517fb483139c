"""Callbacks through which long-running work reports its progress. The base class ignores them all."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convcheck.core.findings import Finding
    from convcheck.core.results import CaseResult


class Progress:
    def remark(self, words: str) -> None:
        """Show the user a message now. The reports do not include it."""

    def recording(self, suite: str, runs: int) -> None:
        """A baseline is about to be recorded, in that many runs."""

    def making_twins(self, suite: str, number_format: str, runs: int, made: int = 0) -> None:
        """A case needs twins that the baseline lacks, after the `made` that it has had. Any thread may call this."""

    def recorded_one(self, suite: str) -> None:
        """One run of a baseline or one twin has finished. Any thread may call this."""

    def planned(self, suite: str, case: str, steps: int, cost: float, folder: Path) -> None:
        """A case is about to run, and will write its trace to `folder`."""

    def found(self, suite: str, case: str, findings: list[Finding]) -> None:
        """These findings are known before the case's twins are made. Any thread may call this."""

    def finished(self, suite: str, result: CaseResult) -> None:
        """A case has its verdict."""

    def tick(self) -> None:
        """Called a few times a second while cases run."""
