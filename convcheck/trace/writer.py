"""Streams a trace to disk: one file for each rank, one JSON event on each line."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FORMAT = 1


def trace_file(folder: Path, rank: int) -> Path:
    return folder / f"trace-rank{rank}.jsonl"


def append(path: Path, kind: str, /, **fields: Any) -> None:
    # The file is opened for each event, so that a killed process loses nothing and a forked one inherits no buffer.
    with path.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps({"kind": kind, **fields}, separators=(",", ":")) + "\n")


def steps_written(path: Path) -> int:
    """Return the last step that an earlier process of this run wrote. A resumed program continues from there."""
    if not path.exists():
        return 0
    with path.open(encoding="utf-8") as stream:
        return max((json.loads(line)["step"] for line in stream if line.startswith('{"kind":"step"')), default=0)
