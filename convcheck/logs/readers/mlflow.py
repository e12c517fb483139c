"""Reads MLflow's file store, in which each metric is a file under a run's `metrics/` folder.

Each line has a time in milliseconds, a value and a step. Newer releases may add a data set's name and digest.
"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from convcheck.logs.column_names import find_best, is_wanted
from convcheck.logs.model import Ending, Table, Unreadable
from convcheck.logs.readers import layouts
from convcheck.logs.readers.cells import ColumnParser
from convcheck.logs.readers.text import Text
from convcheck.trace.signals import Series

_LINE = r"^\s*\d{13}\s+(?P<value>\S+)\s+(?P<step>-?\d+)(?:\s+\S+\s+\S+)?\s*$"
_NOT_RUNS = {".trash", "artifacts", "models"}
_FAILED = re.compile(rb"^status: 4\s*$", re.MULTILINE)
"""A run's meta.yaml has MLflow's `RunStatus` as a number."""


def is_metric_file(text: Text) -> bool:
    return bool(re.match(_LINE, next(filter(str.strip, text.sample), "")))


def read_file(text: Text) -> Table:
    # A metric's name can have slashes, as `train/loss` has, so it is the whole path below `metrics/`.
    path = text.path.resolve()
    folder = next((x for x in path.parents if x.name == "metrics"), path.parent)
    return layouts.join_series({path.relative_to(folder).as_posix(): _read_series(text)}, "", [])


def find_runs(root: Path, named: list[str]) -> dict[Path, dict[Path, str]]:
    """Find the runs below `root` that have a loss. Return the files and names of each run's metrics, by its folder."""
    runs = {}
    for folder in [root] if root.resolve().name == "metrics" else sorted(root.rglob("metrics")):
        run = folder.relative_to(root).parent
        if folder.is_dir() and _NOT_RUNS.isdisjoint(run.parts):
            names = {x: x.relative_to(folder).as_posix() for x in sorted(folder.rglob("*")) if x.is_file()}
            files = {x: name for x, name in names.items() if is_wanted(name, named) and _holds_metric(x)}
            if files and (named or find_best(files.values(), "loss") or find_best(files.values(), "held_out")):
                runs[run] = files
    return runs


def read_runs(root: Path, runs: dict[Path, dict[Path, str]]) -> list[Table]:
    tables = []
    for run, files in runs.items():
        series = {name: _read_series(Text(path)) for path, name in files.items()}
        table = layouts.join_series(series, str(run) if len(runs) > 1 else "", [])
        if (meta := root / run / "meta.yaml").is_file() and _FAILED.search(meta.read_bytes()):
            table = replace(table, ending=Ending("crashed", "MLflow marks this run as FAILED."))
        tables.append(table)
    return tables


def _holds_metric(path: Path) -> bool:
    try:
        return is_metric_file(Text(path))
    except Unreadable:  # another program's `metrics/` may hold images
        return False


def _read_series(text: Text) -> tuple[Series, Series]:
    parsers = {name: ColumnParser(f"the {name} of {text.path.name}") for name in ("step", "value")}
    for first, block in text.blocks():
        lines = pl.Series(block.split("\n"))
        fields = lines.str.extract_groups(_LINE).struct.unnest()
        # The last line may be incomplete, if the run was killed.
        if damaged := (fields["step"].is_null() & (lines.str.strip_chars() != "")).head(-1).arg_true().to_list():
            raise Unreadable(f"Line {first + damaged[0]} of {text.path.name} is not a time, a value and a step.")
        for name, parser in parsers.items():
            parser.add(np.arange(first, first + len(lines)), fields[name])
    steps, values = (parser.column() for parser in parsers.values())
    own = steps.values[np.isin(steps.rows, values.rows)]
    # `log_metric` writes step 0 when it is given no step.
    return own if own.any() else np.arange(len(own), dtype=float), values.values
