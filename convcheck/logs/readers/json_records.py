"""Reads JSON Lines, Hugging Face's trainer_state.json, Megatron-LM's golden values, and a JSON mapping of lists."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells, layouts

Record = dict[str, Any]
_NOT_FINITE = re.compile(r'(":\s*)(-?)(nan|inf)\b')


def is_json(text: str) -> bool:
    """Test whether a JSON object starts within the first few lines."""
    return re.match(r'(.*\n){0,5}?\s*(\[\s*)?\{\s*["}]', text) is not None


def read(text: str) -> list[Table]:
    try:
        return _build_tables(dict(enumerate(_extract_records(json.loads(text)), 1)), "Entry")
    except RecursionError:
        raise Unreadable("The JSON is nested too deeply.") from None
    except ValueError as error:
        damage = error
    records, skipped = {}, []
    # Lines built with an f-string have Python's `nan` and `inf`, which are invalid JSON but show the divergence.
    text = _NOT_FINITE.sub(lambda found: found[1] + ("NaN" if found[3] == "nan" else f"{found[2]}Infinity"), text)
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if isinstance(record := json.loads(line.rstrip(", ")), dict):
                records[number] = record
        except (ValueError, RecursionError):
            skipped += [number] if line.strip() else []
    if len(skipped) >= len(records):
        raise Unreadable(f"The file is neither JSON nor JSON Lines: {damage}.")
    notes = [f"Ignored {len(skipped):,} lines that are not JSON, starting at line {skipped[0]}."] if skipped else []
    return _build_tables(records, "Line", notes)


def _build_tables(records: dict[int, Record], row: str, notes: list[str] | None = None) -> list[Table]:
    found: dict[str, dict[int, Any]] = {}
    for number, record in records.items():
        for name, value in _flatten(record) if dict in map(type, record.values()) else record.items():
            found.setdefault(name, {})[number] = value
    columns = {
        name: cache(partial(cells.parse_column, name, list(x), list(x.values()), row=row)) for name, x in found.items()
    }
    labels = {name: [str(x.get(at, "")) for at in records] for name, x in found.items() if layouts.is_label(name)}
    # A label that only a few records have, such as a seed among the settings, does not identify runs.
    labels = {name: texts for name, texts in labels.items() if 2 * len(found[name]) > len(records)}
    return layouts.split_runs(Table(dict(columns), notes=notes or []), list(records), labels)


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
