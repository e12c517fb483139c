"""Reads one suite file, and reports everything that is wrong with it at once."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convcheck.suite import matrix, rules
from convcheck.suite.document import Document, Place, read
from convcheck.suite.model import DEFAULT_TIMEOUT, Suite
from convcheck.suite.schema import MOST_CASES, MOST_STEPS, Case, SuiteFile
from convcheck.suite.validation import validated
from convcheck.suite.values import shown, suggestion


def load(path: Path, argument: str | None = None) -> Suite:
    document = read(path)
    # Keys that start with `x-` or a dot only hold anchors, and `$schema` is for editors.
    given = {key: value for key, value in document.value.items() if not key.startswith(("x-", ".", "$"))}
    own_program = given.get("reference") is not None
    if "recipe" in given and given["recipe"] is None and not own_program:
        given["recipe"] = {}
    head, doubtful = validated(SuiteFile, given, {"steps": MOST_STEPS}, document.complain)
    if (given.get("recipe") is not None) == own_program and not doubtful & {"recipe", "reference"}:
        either = "either `recipe:` (the built-in trainer) or `reference:` (your own program)"
        ending = ", not both." if own_program else "."
        document.complain(("reference",), f"a suite needs {either}{ending}")
    if head.recipe:
        for key, message in rules.certain(rules.recipe_problems(head.recipe.resolved()), doubtful):
            document.complain(("recipe", key), message)
    entries = _entries(head, doubtful, document)
    cases = _cases(entries, head, own_program, doubtful)

    own = head.reference.model_dump(exclude_unset=True, exclude={"force_fp32"}) if head.reference else {}
    reference = _merged(Case(name="reference", **own), head)
    name = head.name or unicodedata.normalize("NFC", path.stem)
    suite = Suite(path, argument or str(path), name, head, reference, cases)
    if problem := _baseline_problem(suite):
        document.complain(("baseline",), problem)
    document.raise_problems()
    return suite


def _baseline_problem(suite: Suite) -> str | None:
    try:
        real = os.path.realpath(suite.baseline_path)
    except UnicodeEncodeError:
        return f"this locale cannot spell the path {suite.baseline_path}. Set PYTHONUTF8=1, or use a UTF-8 locale."
    if os.path.isdir(real) or (suite.file.baseline or "").endswith("/"):
        return "`baseline` is a folder. Name a file, such as `baselines/my_model.json`."
    if real == os.path.realpath(suite.path):
        return "the baseline would overwrite this suite. Name another file."
    return None


@dataclass(frozen=True)
class _Entry:
    """An item of `cases:`, or the suite's own matrix."""

    keys: dict[str, Any]
    place: Place
    document: Document

    def place_of(self, inside: Place) -> Place:
        axes = self.keys.get("matrix")
        if isinstance(axes, dict) and inside[0] not in self.keys:
            return (*self.place, "matrix", *inside[:1])
        return (*self.place, *inside)

    def complain(self, inside: Place, message: str) -> None:
        self.document.complain(self.place_of(inside), message)


def _entries(head: SuiteFile, doubtful: set[str], document: Document) -> list[_Entry]:
    entries = []
    for at, keys in enumerate(head.cases):
        if isinstance(keys, dict):
            entries.append(_Entry(keys, ("cases", at), document))
        else:
            document.complain(("cases", at), f"a case is a mapping, such as `- name: fp16`, and this is {shown(keys)}.")
    if head.matrix is not None:
        entries.append(_Entry({"matrix": head.matrix}, (), document))
    if not head.cases and not entries and not doubtful & {"cases", "matrix"}:
        document.complain(("cases",), "the suite has no cases. Add `cases:` or a `matrix:`.")
    # Counted before anything is expanded.
    total = 0
    for entry in entries:
        total += matrix.size(entry.keys)
        if total > MOST_CASES:
            entry.complain(
                ("matrix",), f"a suite may have at most {MOST_CASES:,} cases, and this passes that. Split it."
            )
            return []
    return entries


def _cases(entries: list[_Entry], head: SuiteFile, own_program: bool, doubtful: set[str]) -> list[Case]:
    cases: list[tuple[Case, _Entry]] = []
    lines: dict[str, int] = {}
    for entry in entries:
        in_matrix = entry.keys.get("matrix") is not None
        hint = " To drop a combination, list it under the matrix's `exclude:`." if in_matrix else ""
        for keys in matrix.expand(entry.keys, entry.place, entry.document):
            case, faulty = validated(Case, keys, {"name": "unnamed"}, entry.complain)
            merged = _merged(case, head)
            cases.append((merged, entry))
            if "name" not in faulty:
                if case.name in lines:
                    fix = "Keep one of each value, or give the matrix a `name`." if in_matrix else "Rename one."
                    entry.complain(
                        ("name",), f"a case called `{case.name}` is already on line {lines[case.name]}. {fix}"
                    )
                lines.setdefault(case.name, entry.document.line_of(entry.place_of(("name",))))
            for place, message in _problems(case, merged, head, own_program, doubtful | faulty):
                entry.complain(place, f"case `{case.name}`: {message}{hint}")
    for case, entry in cases:
        if case.same_as and (case.same_as not in lines or case.same_as == case.name):
            others = suggestion(case.same_as, lines.keys() - {case.name})
            entry.complain(("same_as",), f"there is no other case `{case.same_as}`.{others}")
    return [case for case, _ in cases]


def _problems(
    case: Case, merged: Case, head: SuiteFile, own_program: bool, doubtful: set[str]
) -> Iterator[tuple[Place, str]]:
    found = list(rules.plant_problems(case, head.steps))
    if own_program and not head.recipe:
        found += rules.command_case_problems(case)
    elif merged.recipe and head.recipe and not own_program:
        found += rules.trainer_case_problems(case, merged.recipe, head.steps)
        inherited = set(rules.recipe_problems(head.recipe.resolved()))
        for key, message in rules.certain(set(rules.recipe_problems(merged.recipe)) - inherited, doubtful):
            yield ("recipe", key), message
    yield from (((key,), message) for key, message in rules.certain(found, doubtful))


def _merged(case: Case, head: SuiteFile) -> Case:
    merged: dict[str, Any] = {
        "env": head.env | case.env,
        "cwd": case.cwd or head.cwd,
        "writable": head.writable + case.writable,
        "spans_nodes": head.spans_nodes if case.spans_nodes is None else case.spans_nodes,
        "timeout": case.timeout or head.timeout or DEFAULT_TIMEOUT,
    }
    if case.force_amp and head.reference and case.command is None:
        merged |= {"command": head.reference.command, "env": head.env | head.reference.env | case.env}
        merged["writable"] += head.reference.writable
        merged["cwd"] = case.cwd or head.reference.cwd or head.cwd
    if head.recipe:
        overrides = {key: getattr(case.recipe, key) for key in case.recipe.model_fields_set} if case.recipe else {}
        merged["recipe"] = head.recipe.model_copy(update=overrides).resolved()
    return case.model_copy(update=merged)
