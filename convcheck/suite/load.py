"""Reads one suite file, and reports everything that is wrong with it at once."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from convcheck.suite import matrix, rules
from convcheck.suite.document import Document, Place, read
from convcheck.suite.model import DEFAULT_TIMEOUT, Suite
from convcheck.suite.recipe import Recipe
from convcheck.suite.schema import MOST_CASES, MOST_STEPS, Case, Plant, Process, Reference, SuiteFile
from convcheck.suite.values import suggestion

Model = TypeVar("Model", bound=BaseModel)
_SECTIONS: dict[str, type[BaseModel]] = {"recipe": Recipe, "reference": Reference, "plant": Plant}
_SYNONYMS = {"learning_rate": "lr", "opt_level": "level", "world_size": "ranks", "dtype": "precision", "cmd": "command"}


def load(path: Path, argument: str | None = None) -> Suite:
    document = read(path)
    # Keys that start with `x-` or a dot only hold anchors.
    given = {key: value for key, value in document.value.items() if not key.startswith(("x-", ".", "$"))}
    if "recipe" in given and given["recipe"] is None:
        given["recipe"] = {}
    file = _validate(SuiteFile, given, (), document)
    if ("recipe" in given) == (given.get("reference") is not None):
        document.complain(
            ("reference",), "a suite needs either `recipe:` (the built-in trainer) or `reference:` (your own program)."
        )
    # The cases are checked even when the head is wrong.
    head = file or SuiteFile(steps=MOST_STEPS, recipe=_valid_recipe(given))
    if file and file.recipe:
        for key, message in rules.recipe_problems(file.recipe.resolved()):
            document.complain(("recipe", key), message)
    cases = _cases(given, head, document)
    document.raise_problems()

    own = head.reference.model_dump(exclude_unset=True, exclude={"force_fp32"}) if head.reference else {}
    reference = _merged(Case(name="reference", **own), head)
    return Suite(path, argument or str(path), head.name or path.stem, head, reference, cases)


def _valid_recipe(given: dict[str, Any]) -> Recipe | None:
    try:
        return Recipe.model_validate(given.get("recipe"))
    except ValidationError:
        return None


def _cases(given: dict[str, Any], head: SuiteFile, document: Document) -> list[Case]:
    listed = given["cases"] if isinstance(given.get("cases"), list) else []
    entries: list[tuple[Place, Any]] = [(("cases", at), entry) for at, entry in enumerate(listed)]
    if given.get("matrix") is not None:
        entries.append(((), {"matrix": given["matrix"]}))
    if not entries:
        document.complain(("cases",), "the suite has no cases. Add `cases:` or a `matrix:`.")
    for place, entry in entries:
        if not isinstance(entry, dict):
            document.complain(place, "a case is a mapping, such as `- name: fp16`, with its keys below the name.")
    expanded = (
        (place, entry, raw)
        for place, entry in entries
        if isinstance(entry, dict)
        for raw in matrix.expand(entry, place, document)
    )
    cases: dict[str, Case] = {}
    places: dict[str, Place] = {}
    for count, (place, entry, raw) in enumerate(itertools.islice(expanded, MOST_CASES + 1)):
        axes = entry.get("matrix") or {}
        for key in axes:
            document.lines[(*place, key)] = document.lines.get((*place, "matrix", key), 1)
        if count == MOST_CASES:
            document.complain(place, f"a suite may have at most {MOST_CASES:,} cases.")
        if isinstance(name := raw.get("name"), str):
            if name in places:
                line = document.lines.get(places[name], 1)
                document.complain((*place, "name"), f"a case called `{name}` is already on line {line}. Rename one.")
            places.setdefault(name, place)
        if case := _validate(Case, raw, place, document):
            cases[case.name] = _merged(case, head)
            hint = " To drop a combination, list it under the matrix's `exclude:`." if axes else ""
            for key, message in _problems(case, cases[case.name], head, "reference" in given):
                document.complain((*place, key), f"case `{case.name}`: {message}{hint}")
    for name, case in cases.items():
        if case.same_as and (case.same_as not in places or case.same_as == name):
            others = suggestion(case.same_as, places.keys() - {name})
            document.complain((*places[name], "same_as"), f"there is no other case `{case.same_as}`.{others}")
    return list(cases.values())


def _problems(case: Case, merged: Case, head: SuiteFile, own_program: bool) -> rules.Problems:
    if own_program:
        yield from rules.command_case_problems(case)
    elif merged.recipe:
        yield from rules.trainer_case_problems(case, merged.recipe, head.steps)
        if case.recipe:
            yield from (("recipe", message) for _, message in rules.recipe_problems(merged.recipe))


def _merged(case: Case, head: SuiteFile) -> Case:
    suite: Process = head
    merged: dict[str, Any] = {
        "env": suite.env | case.env,
        "cwd": case.cwd or suite.cwd,
        "timeout": case.timeout or suite.timeout or DEFAULT_TIMEOUT,
    }
    if head.recipe:
        overrides = {key: getattr(case.recipe, key) for key in case.recipe.model_fields_set} if case.recipe else {}
        merged["recipe"] = head.recipe.model_copy(update=overrides).resolved()
    return case.model_copy(update=merged)


def _validate(model: type[Model], given: Any, place: Place, document: Document) -> Model | None:
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        for error in invalid.errors():
            document.complain((*place, *error["loc"]), _describe(error, model))
        return None


def _describe(error: ErrorDetails, model: type[BaseModel]) -> str:
    keys = [part for part in error["loc"] if isinstance(part, str)]
    key = keys[-1] if keys else ""
    if error["type"] == "extra_forbidden":
        section = _SECTIONS.get(keys[0], model) if len(keys) > 1 else model
        return f"unknown key `{key}`.{_where_it_belongs(key, section)}"
    if error["type"] == "missing":
        return f"`{key}` is missing." if error["loc"][-1] == key else f"`{key}` has too few values."
    if error["type"] == "value_error":
        return f"`{key}`: {error['ctx']['error']}"
    wanted = "should be a mapping of keys" if error["type"] in ("model_type", "dict_type") else error["msg"]
    wanted = wanted.removeprefix("Input ").partition(", unable")[0].partition(", got")[0]
    return f"`{key}`: {wanted[0].lower()}{wanted[1:]}, and is `{error['input']!s:.60}`."


def _where_it_belongs(key: str, section: type[BaseModel]) -> str:
    known = [*section.model_fields, *["matrix"] * (section is Case)]
    meant = key if key in known else _SYNONYMS.get(key, key)
    if meant not in known:
        for other, home in ((Recipe, "under `recipe:`"), (Case, "in a case"), (SuiteFile, "at the top level")):
            if meant in other.model_fields:
                return f" `{meant}` belongs {home}."
    return suggestion(meant, known) or f" The keys here are {', '.join(known)}."
