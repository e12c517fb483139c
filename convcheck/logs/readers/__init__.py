"""Reads a file or folder into one `Table` for each run in it. Start with `read`, which chooses the reader.

The kind of a file is decided by its content, because people rename files. The text readers share `cells.py`, which
parses numbers, and `layouts.py`, which separates runs that share a table.
"""

from __future__ import annotations

import re
from pathlib import Path

from charset_normalizer import from_bytes

from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import delimited, json_records, regex, tensorboard_events

_LOG_NAMES = ("trainer_state.json", "metrics.csv")
"""The logs that Hugging Face's Trainer and Lightning write into a run's folder."""


def read(path: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    """Return one table for each run. `named` lists the columns that the user asked for."""
    try:
        if path.is_dir():
            return _read_folder(path, pattern, named)
        content = path.read_bytes()
        if tensorboard_events.is_event_file(content):
            return tensorboard_events.read([path], path.parent)
    except OSError as error:
        raise Unreadable(f"The file cannot be read: {error.strerror}.") from None
    decoded = from_bytes(content).best()
    if decoded is None:
        raise Unreadable("The file is neither text nor a TensorBoard event file. Unpack it, or save it as CSV.")
    if not (text := str(decoded).strip("\ufeff\x1a")).strip():
        raise Unreadable("The file is empty.")
    if pattern:
        return [regex.read(text, pattern)]
    return json_records.read(text) if json_records.is_json(text) else delimited.read(text, path.stem, named)


def _read_folder(folder: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    if files := sorted(path for path in folder.rglob("*tfevents*") if path.is_file()):
        return tensorboard_events.read(files, folder)
    for name in _LOG_NAMES:
        if (folder / name).is_file():
            return read(folder / name, pattern, named)
    raise Unreadable(f"The folder has no TensorBoard event file, {' or '.join(_LOG_NAMES)}. Name the log file itself.")
