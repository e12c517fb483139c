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
from convcheck.suite.schema import MOST_CASES, Case


def expand(entry: dict[str, Any], place: Place, document: Document) -> Iterator[dict[str, Any]]:
    fixed = {key: value for key, value in entry.items() if key != "matrix"}
    if entry.get("matrix") is None:
        yield fixed
        return
    place = (*place, "matrix")
    axes = dict(entry["matrix"]) if isinstance(entry["matrix"], dict) else {}
    excluded = axes.pop("exclude", None) or []
    axes = {key: values if isinstance(values, list) else [values] for key, values in axes.items()}
    if not axes or not all(axes.values()):
        document.complain(place, "a matrix maps keys to lists of values, such as `precision: [fp16, bf16]`.")
    elif not isinstance(excluded, list) or not all(isinstance(x, dict) and x.keys() <= axes.keys() for x in excluded):
        document.complain((*place, "exclude"), f"`exclude` is a list of mappings with keys among {', '.join(axes)}.")
    elif twice := axes.keys() & fixed.keys():
        document.complain(place, f"`{min(twice)}` is set both in the matrix and beside it. Keep one.")
    elif (size := math.prod(map(len, axes.values()))) > MOST_CASES:
        document.complain(place, f"this matrix has {size:,} combinations, and a suite may have {MOST_CASES:,} cases.")
    else:
        labelled = [[(value, _label(key, value, at)) for at, value in enumerate(axes[key])] for key in axes]
        unwanted = [{_label(key, value, -1) for key, value in rule.items()} for rule in excluded]
        for combination in itertools.product(*labelled):
            values, labels = zip(*combination, strict=True)
            if not any(rule <= set(labels) for rule in unwanted):
                name = "_".join(str(part) for part in (fixed.get("name"), *labels) if part)
                yield fixed | dict(zip(axes, values, strict=True)) | {"name": name}


def _label(key: str, value: Any, position: int) -> str:
    """The value's part of a case's name: the same however the value is spelled."""
    with contextlib.suppress(ValidationError):  # reported when the case itself is validated
        value = getattr(Case.model_validate({"name": "x", key: value}), key)
    if key == "loss_scale" and isinstance(value, float):
        return "unscaled" if value == 1 else f"static{value:.10g}"
    if value is None or isinstance(value, bool):
        return "eager" if key == "compile" else key if value else f"no_{key}"
    if isinstance(value, (int, float)):
        return f"{key}{value:.10g}"
    return re.sub(r"\W+", "_", value) if isinstance(value, str) else f"{key}{position + 1}"
