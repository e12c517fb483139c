"""Expands a `matrix:` into one case for each combination of its values."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from convcheck.suite.document import Document, Place
from convcheck.suite.schema import SET_UP_STEPS, Case
from convcheck.suite.values import quoted


def count_cases(entry: dict[str, Any]) -> int:
    """Count the cases in an entry of `cases:`, before any is excluded."""
    return math.prod(len(values) or 1 for values in _read_axes(entry).values())


def _read_axes(entry: dict[str, Any]) -> dict[str, list[Any]]:
    given = entry["matrix"] if isinstance(entry.get("matrix"), dict) else {}
    axes = {key: values if isinstance(values, list) else [values] for key, values in given.items() if key != "exclude"}
    if axes.get("order") and all(step in SET_UP_STEPS for step in axes["order"]):  # one order, not a list of orders
        axes["order"] = [axes["order"]]
    return axes


def expand(entry: dict[str, Any], place: Place, document: Document) -> Iterator[dict[str, Any]]:
    """Yield the keys of each case in an entry. An entry without a matrix is one case."""
    fixed = {key: value for key, value in entry.items() if key != "matrix"}
    if entry.get("matrix") is None:
        yield fixed
        return
    place = (*place, "matrix")
    axes = _read_axes(entry)
    excluded = (entry["matrix"].get("exclude") or []) if axes else []
    if not axes or not all(axes.values()):
        document.add_error(place, "a matrix maps keys to lists of values, such as `precision: [fp16, bf16]`.")
    elif not isinstance(excluded, list) or not all(isinstance(x, dict) and x.keys() <= axes.keys() for x in excluded):
        document.add_error((*place, "exclude"), f"`exclude` is a list of mappings with keys among {', '.join(axes)}.")
    elif twice := axes.keys() & fixed.keys():
        document.add_error(place, f"`{min(twice)}` is set both in the matrix and beside it. Keep one.")
    else:
        parsed = {key: [_parse_value(key, value) for value in values] for key, values in axes.items()}
        rules = [
            _find_excluded_positions(rule, parsed, (*place, "exclude", at), document)
            for at, rule in enumerate(excluded)
        ]
        combinations = _combine(axes, rules)
        if not combinations:
            document.add_error((*place, "exclude"), "`exclude` leaves no case in this matrix. Exclude less.")
        for positions in combinations:
            labels = (_name_part(key, parsed[key][at], at) for key, at in positions.items())
            name = fixed.get("name")
            if not isinstance(name, (list, dict)):  # such a name is reported when the case is validated
                name = "_".join(part for part in (name, *labels) if part)
            yield fixed | {key: axes[key][at] for key, at in positions.items()} | {"name": name}


def _combine(axes: dict[str, list[Any]], excluded: list[dict[str, set[int]]]) -> list[dict[str, int]]:
    """Return every combination that is not excluded, as the position of each key's value."""
    product = itertools.product(*(range(len(values)) for values in axes.values()))
    combinations = (dict(zip(axes, positions, strict=True)) for positions in product)
    return [x for x in combinations if not any(all(x[key] in rule[key] for key in rule) for rule in excluded)]


def _parse_value(key: str, value: Any) -> Any:
    """Parse a value, so that two spellings of it compare equal."""
    with contextlib.suppress(ValidationError):  # reported when the case itself is validated
        return getattr(Case.model_validate({"name": "x", key: value}), key)
    return value


def _find_excluded_positions(
    rule: dict[str, Any], parsed: dict[str, list[Any]], place: Place, document: Document
) -> dict[str, set[int]]:
    """For each key of an `exclude` rule, find the positions of its value in the matrix."""
    found = {}
    for key, value in rule.items():
        wanted = _parse_value(key, value)
        found[key] = {at for at, other in enumerate(parsed[key]) if other == wanted}
        if not found[key]:
            message = f"this excludes nothing: {quoted(value)} is not among the matrix's values of {quoted(key)}."
            document.add_error((*place, key), f"{message} Name one of them.")
    return found


def _name_part(key: str, value: Any, position: int) -> str:
    """Return what a matrix value contributes to the case's name, such as `fp16` or `ranks2`."""
    if key == "loss_scale" and isinstance(value, float):
        return "unscaled" if value == 1 else f"static{value:.10g}"
    if value is None or isinstance(value, bool):
        return "eager" if key == "compile" else key if value else f"no_{key}"
    if isinstance(value, (int, float)):
        return f"{key}{value:.10g}"
    return re.sub(r"\W+", "_", value) if isinstance(value, str) else f"{key}{position + 1}"
