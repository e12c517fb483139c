"""One reader for each kind of log. A file's kind goes by its content, since people rename files."""

from __future__ import annotations

import re
from pathlib import Path

from charset_normalizer import from_bytes

from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import delimited, events, matched, records

_IN_A_FOLDER = ("trainer_state.json", "metrics.csv")
"""What the Trainer and Lightning leave there."""


def read(path: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    """One table for each run. `named` are the columns that the user asked for."""
    try:
        if path.is_dir():
            return _folder(path, pattern, named)
        content = path.read_bytes()
        if events.is_events(content):
            return events.read([path], path.parent)
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror}.") from None
    decoded = from_bytes(content).best()
    if decoded is None:
        raise Unreadable("It is neither text nor a TensorBoard event file. Unpack it, or save it as CSV.")
    if not (text := str(decoded).strip("\ufeff\x1a")).strip():
        raise Unreadable("It is empty.")
    if pattern:
        return [matched.read(text, pattern)]
    return records.read(text) if records.is_json(text) else delimited.read(text, path.stem, named)


def _folder(folder: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    if files := sorted(path for path in folder.rglob("*tfevents*") if path.is_file()):
        return events.read(files, folder)
    for name in _IN_A_FOLDER:
        if (folder / name).is_file():
            return read(folder / name, pattern, named)
    raise Unreadable(
        f"It is a folder with no TensorBoard event file, {' or '.join(_IN_A_FOLDER)}. Name the log itself."
    )
