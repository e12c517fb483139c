"""What a run cost. It is kept apart from the trace, which is the same whenever the run is."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

_FILE = "usage.json"


@dataclass(frozen=True)
class Usage:
    """Of the first rank."""

    step_seconds: float | None = None
    """The median, from the end of one step to the end of the next."""
    memory: int | None = None
    """The peak in bytes: on the GPU if it used one, and otherwise resident."""
    imports: list[str] = field(default_factory=list)
    """The large libraries that it imported, in order."""
    processor: str = ""

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Usage:
        """Empty for a run that was killed before it could tell."""
        try:
            return cls(**json.loads((folder / _FILE).read_bytes()))
        except (OSError, ValueError):
            return cls()
