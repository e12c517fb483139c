"""The files by which a run's processes tell the keeper and convcheck where they stand."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Mailbox(NamedTuple):
    scratch: str

    @property
    def folder(self) -> Path:
        return Path(self.scratch, "mailbox")

    @property
    def journal(self) -> Path:
        return self.folder / "files.jsonl"

    @property
    def ended(self) -> Path:
        """Its presence asks the keeper to kill the run, which has taken its steps."""
        return self.folder / "ended"

    def stopped(self, rank: int) -> Path:
        return self.folder / f"stopped-{rank}"

    def place(self, pid: int | str) -> Path:
        """It holds the line at which a process is waiting, while that has taken no step."""
        return self.folder / f"waiting-{pid}"
