"""Streams a trace to disk: one file for each rank, one JSON event on each line."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TextIO

FORMAT = 1


def trace_file(folder: Path, rank: int) -> Path:
    return folder / f"trace-rank{rank}.jsonl"


def append(stream: TextIO, kind: str, /, **fields: Any) -> None:
    stream.write(json.dumps({"kind": kind, **fields}, separators=(",", ":")) + "\n")
    stream.flush()  # so that a killed process loses nothing, and a forked one inherits an empty buffer


def count_updates(path: Path) -> int:
    """Count the updates in a trace that is still being written, without the cost of parsing it."""
    return path.read_bytes().count(b'{"kind":"step"') if path.exists() else 0


def steps_written(path: Path) -> int:
    """Return the last step that an earlier process of this run wrote. A resumed program continues from there."""
    if not path.exists():
        return 0
    with path.open(encoding="utf-8") as stream:
        return max((json.loads(line)["step"] for line in stream if line.startswith('{"kind":"step"')), default=0)
