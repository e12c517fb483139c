"""Validates one section of a suite with pydantic, and rewords pydantic's errors for the author of the suite."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from convcheck.suite.document import Place
from convcheck.suite.schema import Case, Plant, Recipe, Reference, SuiteFile
from convcheck.suite.values import find_closest, quoted

Model = TypeVar("Model", bound=BaseModel)

_SECTIONS: dict[str, type[BaseModel]] = {"recipe": Recipe, "reference": Reference, "plant": Plant}
_LOCATIONS = ((Recipe, "under `recipe:`"), (Case, "in a case"), (SuiteFile, "at the top level"))
_SYNONYMS = {
    "amp": "precision",
    "arch": "model",
    "cmd": "command",
    "dataset": "data",
    "dtype": "precision",
    "environment": "env",
    "epochs": "steps",
    "iterations": "steps",
    "learning_rate": "lr",
    "lr": "learning_rate",
    "opt_level": "level",
    "scheduler": "decay",
    "tests": "cases",
    "world_size": "ranks",
}
# What a value should be, by the prefix of pydantic's error type.
_EXPECTED = {
    "int_": "a whole number",
    "float_": "a number",
    "finite_": "a finite number",
    "bool_": "true or false",
    "string_type": "text",
    "list_": "a list, each item after `- `",
    "tuple_": "a list, such as [0.9, 0.999]",
    "dict_": "a mapping, each `key: value` on an indented line",
    "model_": "a mapping, each `key: value` on an indented line",
    "greater_than_equal": "at least {ge:,.15g}",
    "greater_than": "more than {gt:,.15g}",
    "less_than_equal": "at most {le:,.15g}",
    "less_than": "less than {lt:,.15g}",
    "string_too_long": "at most {max_length} characters long",
    "too_long": "at most {max_length} values",
}


def validate_section(
    model: type[Model], given: dict[str, Any], placeholders: dict[str, Any], add_error: Callable[[Place, str], None]
) -> tuple[Model, set[str]]:
    """Return the section without its bad keys, so that the rest can still be checked, and the names of those keys.

    A misspelled key is listed under its likely correct name. `placeholders` has a value for each required key.
    """
    try:
        return model.model_validate(given), set()
    except ValidationError as invalid:
        errors = invalid.errors()
    good, bad_keys = dict(given), set()
    for error in errors:
        place = error["loc"]
        nested = len(place) > 1 and place[0] in _SECTIONS
        section, key = (_SECTIONS[str(place[0])], str(place[1])) if nested else (model, str(place[0]))
        if error["type"] == "extra_forbidden":
            meant, hint = _guess_key(key, section)
            add_error(place, f"unknown key {quoted(key)}. {hint}")
            bad_keys.add(meant)
        else:
            add_error(place, _describe_error(error, key))
            bad_keys.add(key)
        if nested and section is not Reference:
            good[str(place[0])] = {name: value for name, value in good[str(place[0])].items() if name != key}
        else:
            good.pop(str(place[0]), None)
    return model.model_validate(placeholders | {key: x for key, x in good.items() if x is not None}), bad_keys


def _describe_error(error: ErrorDetails, key: str) -> str:
    kind, given = error["type"], error["input"]
    if key == "env" and len(error["loc"]) > error["loc"].index(key) + 1:
        key = f"env.{error['loc'][error['loc'].index(key) + 1]}"
    if kind == "missing":
        example = {"steps": "40", "name": "fp16", "command": "python train.py"}.get(key)
        return f"`{key}` is missing. Add it, as in `{key}: {example}`." if example else f"`{key}` needs two values."
    if kind == "value_error":
        return f"{quoted(key)}: {error['ctx']['error']}"
    if kind.endswith("too_short") or given is None:
        return f"{quoted(key)} is empty. Give it a value, or leave it out."
    expected = next((text for start, text in _EXPECTED.items() if kind.startswith(start)), "something else")
    expected = expected.format(**error.get("ctx", {}))
    return f"{quoted(key)} should be {expected}, but is {quoted(given)}.{_suggest_fix(key, given)}"


def _suggest_fix(key: str, given: Any) -> str:
    if key == "reference":
        return " Put the training command under it, as `command:`, or write `reference: none`."
    if key == "timeout":
        return " Write seconds, or a time such as `30 min`."
    if isinstance(given, str) and re.fullmatch(r"\d+(,\d+)+", given):
        return " Write a point for decimals, and no comma between thousands."
    return ""


@functools.lru_cache(maxsize=256)  # a matrix repeats a mistake in each of its cases
def _guess_key(key: str, section: type[BaseModel]) -> tuple[str, str]:
    """Return the key that an unknown key was probably meant to be, and the advice to give."""
    known = [*section.model_fields, "matrix"] if section is Case else list(section.model_fields)
    plain = key.strip().lower().replace("-", "_")
    names = (plain, _SYNONYMS.get(plain, plain))
    if plain == "exclude" or key == "matrix":
        return plain, "`exclude` belongs in a `matrix:`, and `matrix` in a case or at the top level."
    for name in names:
        if name in known:
            return name, f"Did you mean `{name}`?"
    for name in names:
        for other, location in _LOCATIONS:
            if name in other.model_fields:
                return name, f"`{name}` belongs {location}."
    if close := find_closest(plain, known):
        return close, f"Did you mean `{close}`?"
    return plain, f"The keys here are {', '.join(known)}."
