"""Puts a measured place (an operator, its module and its source line) into words, and groups places by fault."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from convcheck.core.findings import describe_line, module_text
from convcheck.judge.evidence import Evidence
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Place

Record = TypeVar("Record")

CAST = "a cast"
_OPERATOR_WORDS = {
    "to_copy": CAST,
    "copy": "a copy",
    "add": "an addition",
    "r?sub": "a subtraction",
    "mul": "a multiplication",
    "div": "a division",
    "(add|badd|scaled_)?b?mm|(add)?mv": "a matmul",
    "convolution": "a convolution",
    ".*attention.*": "attention",
    "fused_(sgd|ada).*": "the fused optimizer kernel",
}
"""Plain names for the ATen operators, by pattern, whose own names do not appear in a user's code."""


def describe_operator(operator: str) -> str:
    """Name an ATen operator as a user knows it: "a matmul" for aten.addmm, "`softmax`" for aten._softmax."""
    name = operator.removeprefix("aten.").strip("_")
    name = re.sub("^(foreach|native|safe)_|_backward.*", "", name)
    return next((words for pattern, words in _OPERATOR_WORDS.items() if re.fullmatch(pattern, name)), f"`{name}`")


def describe_module(place: Place, evidence: Evidence) -> str | None:
    """Return "head" or "module 0 (Linear)"; or if there are several models, "head (Linear) of the model Critic"."""
    if not place.module:
        return None
    if place.model is None:
        return evidence.module_text(place.module)
    return describe_module_of_model(place.module, place.module_class, place.model)


def describe_module_of_model(name: str, module_class: str | None, model: str | None) -> str:
    if name == module_class:  # a whole model is named by its class
        return model or name
    text = module_text(name, module_class)
    return f"{text} of the model {model}" if model else text


def has_layers(module: str, ranks: list[Trace]) -> bool:
    """Whether a module contains others, so that one of its lines is a smaller place than it is.

    The line of a single layer may be the one that calls the whole model. A whole model is named by its class.
    """
    owners = (name.rpartition(".")[0] for trace in ranks for name in trace.tensors)
    return module[:1].isupper() or any(x.startswith(f"{module}.") for x in owners)


def describe_scope(place: Place, evidence: Evidence) -> str | None:
    """Return the module, or "the backward pass of" the module."""
    module = describe_module(place, evidence)
    if place.phase == "backward":
        return f"the backward pass of {module}" if module else "the backward pass"
    return module


def describe_place(place: Place, evidence: Evidence) -> str:
    """Return a phrase such as "a matmul in head at train.py:12"."""
    text = describe_operator(place.operator)
    if scope := describe_scope(place, evidence):
        text += f" in {scope}"
    if line := describe_line(place):
        text += f" at {line}"
    return text


def group_by_fault(records: Iterable[Record], marks: Callable[[Record], set[object]]) -> list[list[Record]]:
    """Join records that share a mark, such as a source line, directly or through other records.

    One fault appears in many layers, steps and lines, and must become one finding. If the records are sorted worst
    first, so are the groups, and each group starts with its worst record.
    """
    groups: list[tuple[set[object], list[Record]]] = []
    for record in records:
        groups.append((marks(record), [record]))
        first, *others = (group for group in groups if group[0] & groups[-1][0])
        for other in others:
            first[0].update(other[0])
            first[1].extend(other[1])
            groups.remove(other)
    return [members for _, members in groups]
