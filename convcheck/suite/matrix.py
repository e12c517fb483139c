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
from convcheck.suite.values import shown


def size(entry: dict[str, Any]) -> int:
    """The cases that an entry stands for, before any is excluded."""
    return math.prod(len(values) or 1 for values in _axes(entry).values())


def _axes(entry: dict[str, Any]) -> dict[str, list[Any]]:
    given = entry["matrix"] if isinstance(entry.get("matrix"), dict) else {}
    axes = {key: values if isinstance(values, list) else [values] for key, values in given.items() if key != "exclude"}
    if axes.get("order") and all(step in SET_UP_STEPS for step in axes["order"]):  # one order, not several of one step
        axes["order"] = [axes["order"]]
    return axes


def expand(entry: dict[str, Any], place: Place, document: Document) -> Iterator[dict[str, Any]]:
    fixed = {key: value for key, value in entry.items() if key != "matrix"}
    if entry.get("matrix") is None:
        yield fixed
        return
    place = (*place, "matrix")
    axes = _axes(entry)
    excluded = (entry["matrix"].get("exclude") or []) if axes else []
    if not axes or not all(axes.values()):
        document.complain(place, "a matrix maps keys to lists of values, such as `precision: [fp16, bf16]`.")
    elif not isinstance(excluded, list) or not all(isinstance(x, dict) and x.keys() <= axes.keys() for x in excluded):
        document.complain((*place, "exclude"), f"`exclude` is a list of mappings with keys among {', '.join(axes)}.")
    elif twice := axes.keys() & fixed.keys():
        document.complain(place, f"`{min(twice)}` is set both in the matrix and beside it. Keep one.")
    else:
        meant = {key: [_meaning(key, value) for value in values] for key, values in axes.items()}
        unwanted = [_matches(rule, meant, (*place, "exclude", at), document) for at, rule in enumerate(excluded)]
        kept = [
            positions
            for combination in itertools.product(*(range(len(values)) for values in axes.values()))
            for positions in [dict(zip(axes, combination, strict=True))]
            if not any(all(positions[key] in rule[key] for key in rule) for rule in unwanted)
        ]
        if not kept:
            document.complain((*place, "exclude"), "`exclude` leaves no case in this matrix. Exclude less.")
        for positions in kept:
            labels = (_label(key, meant[key][at], at) for key, at in positions.items())
            name = fixed.get("name")
            if not isinstance(name, (list, dict)):
                name = "_".join(part for part in (name, *labels) if part)
            yield fixed | {key: axes[key][at] for key, at in positions.items()} | {"name": name}


def _meaning(key: str, value: Any) -> Any:
    """The same however the value is spelled."""
    with contextlib.suppress(ValidationError):  # reported when the case itself is validated
        return getattr(Case.model_validate({"name": "x", key: value}), key)
    return value


def _matches(
    rule: dict[str, Any], meant: dict[str, list[Any]], place: Place, document: Document
) -> dict[str, set[int]]:
    """For each key of an `exclude` rule, where its value stands in the matrix."""
    found = {}
    for key, value in rule.items():
        meaning = _meaning(key, value)
        found[key] = {at for at, other in enumerate(meant[key]) if other == meaning}
        if not found[key]:
            message = f"this excludes nothing: {shown(value)} is not among the matrix's values of {shown(key)}."
            document.complain((*place, key), f"{message} Name one of them.")
    return found


def _label(key: str, value: Any, position: int) -> str:
    """The value's part of a case's name."""
    if key == "loss_scale" and isinstance(value, float):
        return "unscaled" if value == 1 else f"static{value:.10g}"
    if value is None or isinstance(value, bool):
        return "eager" if key == "compile" else key if value else f"no_{key}"
    if isinstance(value, (int, float)):
        return f"{key}{value:.10g}"
    return re.sub(r"\W+", "_", value) if isinstance(value, str) else f"{key}{position + 1}"
