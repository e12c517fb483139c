"""Reads a file or folder into one `Table` for each run in it. Start with `read`, which chooses the reader.

The kind of a file is decided by its content, because people rename files. The text readers share `text.py`, which
reads in blocks, `cells.py`, which parses numbers, and `layouts.py`, which separates runs that share a table.
"""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import console, delimited, json_records, mlflow, regex, tensorboard_events
from convcheck.logs.readers.text import Text

_MAX_BYTES = 2 * 10**9
_LOG_NAMES = ("trainer_state.json", "metrics.csv", "results.csv")
"""The logs that Hugging Face's Trainer, Lightning and Ultralytics write into a run's folder."""


def read(path: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    """Return one table for each run. `named` lists the columns that the user asked for."""
    try:
        if path.is_fifo():  # as with <(grep loss train.log). The readers open a file more than once.
            with tempfile.TemporaryDirectory() as folder:
                with path.open("rb") as pipe, (copy := Path(folder, path.name)).open("wb") as file:
                    shutil.copyfileobj(pipe, file)
                return _read_file(copy, pattern, named)
        return _read_folder(path, pattern, named) if path.is_dir() else _read_file(path, pattern, named)
    except OSError as error:
        raise Unreadable(f"The file cannot be read: {error.strerror}.") from None


def _read_file(path: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    _check_size([path])
    if tensorboard_events.is_event_file(path):
        return tensorboard_events.read([path], path.parent)
    text = Text(path)
    if not any(map(str.strip, text.sample)):
        raise Unreadable("The file is empty.")
    if pattern:
        return regex.read(text, pattern, named)
    if json_records.is_json(text):
        return json_records.read(text, named)
    if mlflow.is_metric_file(text):
        return [mlflow.read_file(text)]
    header = delimited.find_header(text, named)
    # Console output may contain a table, and a table's cells may contain "loss=0.1". A header at the top decides.
    if header and (header.opens_file(named) or not console.is_console_output(text, named)):
        return delimited.read(text, header, named)
    return [console.read(text, named)]


def _read_folder(folder: Path, pattern: re.Pattern[str] | None, named: list[str]) -> list[Table]:
    # MLflow comes first, because it keeps copies of TensorBoard's files among a run's artifacts.
    if runs := mlflow.find_runs(folder, named):
        _check_size([path for files in runs.values() for path in files])
        return mlflow.read_runs(folder, runs)
    if files := sorted(path for path in folder.rglob("*tfevents*") if path.is_file()):
        _check_size(files)
        return tensorboard_events.read(files, folder)
    for name in _LOG_NAMES:
        if (folder / name).is_file():
            return _read_file(folder / name, pattern, named)
    raise Unreadable(
        f"The folder has no TensorBoard event file, no loss from MLflow, and no {' or '.join(_LOG_NAMES)}. "
        "Name the log file itself."
    )


def _check_size(files: list[Path]) -> None:
    if (size := sum(path.stat().st_size for path in files)) > _MAX_BYTES:
        raise Unreadable(
            f"The log has {size / 1e9:.1f} GB, and the limit is {_MAX_BYTES / 1e9:.0f} GB. "
            "Keep only one run, the columns of the step and the losses, or every tenth row."
        )
