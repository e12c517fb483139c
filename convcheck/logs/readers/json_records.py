"""Reads JSON Lines, Hugging Face's trainer_state.json, Megatron-LM's golden values, and a JSON mapping of lists."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import layouts
from convcheck.logs.readers.text import Text

Record = dict[str, Any]
_NOT_FINITE = re.compile(r'(":\s*)(-?)(nan|inf)\b')
_JSON_LINE = re.compile(r"""\s*(["}\]]|\{(?!')|\[\s*($|[{"])|([-+.\deE]+|NaN|null),?\s*$)""")
_MAX_DOCUMENT_BYTES = 10**8
"""A JSON document, unlike JSON Lines, must be parsed whole, which takes about ten times its size in memory."""
_BLOCK_RECORDS = 20_000


def is_json(text: Text) -> bool:
    """Test whether an object starts within the first few lines, and is more than the settings above console output."""
    lines = [line for line in text.sample if line.strip()]
    starts = re.match(r'(.*\n){0,5}?\s*(\[\s*)?\{\s*["}]', "\n".join(lines[:8]))
    others = sum(not _JSON_LINE.match(line) for line in lines)
    return bool(starts) and others <= max(len(lines) / 2, 2)


def read(text: Text, named: list[str]) -> list[Table]:
    problem = f"The limit for a JSON document is {_MAX_DOCUMENT_BYTES / 1e6:.0f} MB. Save the log as JSON Lines or CSV."
    if text.path.stat().st_size <= _MAX_DOCUMENT_BYTES:
        try:
            records = _extract_records(json.loads("".join(block for _, block in text.blocks())))
        except RecursionError:
            raise Unreadable("The JSON is nested too deeply.") from None
        except ValueError as error:
            problem = f"The file is neither JSON nor JSON Lines: {error}."
        else:
            builder = layouts.TableBuilder(named, "Entry")
            return builder.build(_add_records(builder, enumerate(records, 1)), [])
    skipped: list[int] = []
    if len(list(_parse_lines("\n".join(text.sample), 1, skipped))) <= len(skipped):
        raise Unreadable(problem)
    builder, skipped = layouts.TableBuilder(named), []
    count = sum(_add_records(builder, _parse_lines(block, first, skipped)) for first, block in text.blocks())
    notes = [f"Ignored {len(skipped):,} lines that are not JSON, starting at line {skipped[0]}."] if skipped else []
    return builder.build(count, notes)


def _parse_lines(block: str, first: int, skipped: list[int]) -> Iterator[tuple[int, Record]]:
    # Lines built with an f-string have Python's `nan` and `inf`, which are invalid JSON but show the divergence.
    block = _NOT_FINITE.sub(lambda found: found[1] + ("NaN" if found[3] == "nan" else f"{found[2]}Infinity"), block)
    for number, line in enumerate(block.split("\n"), first):
        try:
            if isinstance(record := json.loads(line.rstrip(", ")), dict):
                yield number, record
        except (ValueError, RecursionError):
            skipped += [number] if line.strip() else []


def _add_records(builder: layouts.TableBuilder, records: Iterator[tuple[int, Record]]) -> int:
    """Add numbered records to the table, and return how many there were."""
    count = 0
    while block := list(islice(records, _BLOCK_RECORDS)):
        found: dict[str, dict[int, Any]] = {}
        for number, record in block:
            for name, value in _flatten(record) if dict in map(type, record.values()) else record.items():
                found.setdefault(name, {})[number] = value
        for name in filter(builder.needs, found):
            builder.add(name, np.array(list(found[name])), pl.Series(list(map(str, found[name].values()))))
        count += len(block)
    return count


def _flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _extract_records(document: Any) -> list[Record]:
    if isinstance(document, list):
        return [x for x in document if isinstance(x, dict)]
    if isinstance(history := document.get("log_history"), list):
        # Drop the Trainer's final summary, whose train_loss is the mean over the whole run.
        return [x for x in history if isinstance(x, dict) and "train_runtime" not in x]
    if golden := {name: x for name, x in document.items() if isinstance(x, dict) and "values" in x}:
        return [record for name, metric in golden.items() for record in _extract_golden_values(name, metric)]
    lists = {name: x for name, x in _flatten(document) if isinstance(x, list) and x}
    if nested := [x for x in lists.values() if isinstance(x[0], dict)]:
        return _extract_records(max(nested, key=len))
    if lists:
        longest = max(map(len, lists.values()))
        return [{name: x[at] for name, x in lists.items() if len(x) == longest} for at in range(longest)]
    return [document]


def _extract_golden_values(name: str, metric: Record) -> list[Record]:
    values = metric["values"]
    if isinstance(values, list):
        start, interval = metric.get("start_step", 0), metric.get("step_interval", 1)
        if not isinstance(start, int) or not isinstance(interval, int):
            raise Unreadable(f"The start_step or the step_interval of {name} is not a whole number.")
        values = {start + at * interval: value for at, value in enumerate(values)}
    if not isinstance(values, dict):
        raise Unreadable(f"The values of {name} are neither a list nor a mapping from steps.")
    # Megatron-LM writes the text "nan" for a step that it did not log, and the number NaN for a real NaN.
    return [{"step": step, name: value} for step, value in values.items() if value != "nan"]
