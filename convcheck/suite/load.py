"""Reads one suite file, and reports all of its errors at once.

Validation continues past a bad key by leaving that key out. `bad_keys` names the keys that were left out, so that
errors which only follow from their absence are not reported.
"""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convcheck.suite import matrix, rules
from convcheck.suite.document import Document, Place, read_document
from convcheck.suite.model import DEFAULT_TIMEOUT, Suite
from convcheck.suite.schema import MAX_CASES, MAX_STEPS, NO_REFERENCE, Case, SuiteFile
from convcheck.suite.validation import validate_section
from convcheck.suite.values import quoted, suggestion


def load(path: Path, argument: str | None = None) -> Suite:
    """Load a suite. `argument` is its name on the command line, which suggested commands repeat."""
    document = read_document(path)
    # Keys that start with `x-` or a dot only hold anchors, and `$schema` is for editors.
    given = {key: value for key, value in document.value.items() if not key.startswith(("x-", ".", "$"))}
    has_commands = given.get("reference") is not None
    has_reference = str(given.get("reference")).strip().lower() != NO_REFERENCE or not has_commands
    if not has_reference:
        del given["reference"]
    if "recipe" in given and given["recipe"] is None and not has_commands:
        given["recipe"] = {}
    file, bad_keys = validate_section(SuiteFile, given, {"steps": MAX_STEPS}, document.add_error)
    if (given.get("recipe") is not None) == has_commands and not bad_keys & {"recipe", "reference"}:
        either = "either `recipe:` (the built-in trainer) or `reference:` (your own program)"
        ending = ", not both." if has_commands else "."
        document.add_error(("reference",), f"a suite needs {either}{ending}")
    if file.recipe:
        for key, message in rules.drop_follow_on_errors(rules.recipe_problems(file.recipe.resolved()), bad_keys):
            document.add_error(("recipe", key), message)
    entries = _collect_entries(file, bad_keys, document)
    cases = _build_cases(entries, file, has_commands, bad_keys)

    reference_keys = (
        file.reference.model_dump(exclude_unset=True, include=set(Case.model_fields)) if file.reference else {}
    )
    reference = _with_inherited_keys(Case(name="reference", **reference_keys), file)
    name = file.name or unicodedata.normalize("NFC", path.stem)
    suite = Suite(path, argument or str(path), name, file, reference, cases, has_reference)
    if problem := _find_baseline_problem(suite):
        document.add_error(("baseline",), problem)
    document.raise_errors()
    return suite


def _find_baseline_problem(suite: Suite) -> str | None:
    try:
        real = os.path.realpath(suite.baseline_path)
    except UnicodeEncodeError:
        return f"this locale cannot encode the path {suite.baseline_path}. Set PYTHONUTF8=1, or use a UTF-8 locale."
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
        """Locate one of the case's keys in the file. The key may be inside the matrix."""
        axes = self.keys.get("matrix")
        if isinstance(axes, dict) and inside[0] not in self.keys:
            return (*self.place, "matrix", *inside[:1])
        return (*self.place, *inside)

    def add_error(self, inside: Place, message: str) -> None:
        self.document.add_error(self.place_of(inside), message)


def _collect_entries(file: SuiteFile, bad_keys: set[str], document: Document) -> list[_Entry]:
    entries = []
    for at, keys in enumerate(file.cases):
        if isinstance(keys, dict):
            entries.append(_Entry(keys, ("cases", at), document))
        else:
            document.add_error(
                ("cases", at), f"a case is a mapping, such as `- name: fp16`, but this is {quoted(keys)}."
            )
    if file.matrix is not None:
        entries.append(_Entry({"matrix": file.matrix}, (), document))
    if not file.cases and not entries and not bad_keys & {"cases", "matrix"}:
        document.add_error(("cases",), "the suite has no cases. Add `cases:` or a `matrix:`.")
    # Count before expanding, since a matrix can be huge.
    total = 0
    for entry in entries:
        total += matrix.count_cases(entry.keys)
        if total > MAX_CASES:
            entry.add_error(("matrix",), f"a suite may have at most {MAX_CASES:,} cases. Split it into several suites.")
            return []
    return entries


def _build_cases(entries: list[_Entry], file: SuiteFile, has_commands: bool, bad_keys: set[str]) -> list[Case]:
    cases: list[tuple[Case, _Entry]] = []
    lines: dict[str, int] = {}
    for entry in entries:
        in_matrix = entry.keys.get("matrix") is not None
        hint = " To drop a combination, list it under the matrix's `exclude:`." if in_matrix else ""
        for keys in matrix.expand(entry.keys, entry.place, entry.document):
            case, bad_case_keys = validate_section(Case, keys, {"name": "unnamed"}, entry.add_error)
            lists = {"keep_fp32": file.keep_fp32 + case.keep_fp32, "accept": file.accept + case.accept}
            merged = _with_inherited_keys(case, file).model_copy(update=lists)
            cases.append((merged, entry))
            if "name" not in bad_case_keys:
                if case.name in lines:
                    fix = "Keep one of each value, or give the matrix a `name`." if in_matrix else "Rename one."
                    entry.add_error(
                        ("name",), f"a case called `{case.name}` is already on line {lines[case.name]}. {fix}"
                    )
                lines.setdefault(case.name, entry.document.line_of(entry.place_of(("name",))))
            for place, message in _find_case_problems(case, merged, file, has_commands, bad_keys | bad_case_keys):
                entry.add_error(place, f"case `{case.name}`: {message}{hint}")
    for case, entry in cases:
        if case.same_as and (case.same_as not in lines or case.same_as == case.name):
            others = suggestion(case.same_as, lines.keys() - {case.name})
            entry.add_error(("same_as",), f"there is no other case `{case.same_as}`.{others}")
    return [case for case, _ in cases]


def _find_case_problems(
    case: Case, merged: Case, file: SuiteFile, has_commands: bool, bad_keys: set[str]
) -> Iterator[tuple[Place, str]]:
    found = list(rules.plant_problems(case, file.steps))
    if has_commands and not file.recipe:
        found += rules.command_case_problems(case)
        if case.force_amp and merged.command is None and not bad_keys:
            found.append(("command", "this suite has `reference: none`, so each case needs a `command:`."))
    elif merged.recipe and file.recipe and not has_commands:
        found += rules.trainer_case_problems(case, merged.recipe, file.steps)
        inherited = set(rules.recipe_problems(file.recipe.resolved()))
        for key, message in rules.drop_follow_on_errors(
            set(rules.recipe_problems(merged.recipe)) - inherited, bad_keys
        ):
            yield ("recipe", key), message
    yield from (((key,), message) for key, message in rules.drop_follow_on_errors(found, bad_keys))


def _with_inherited_keys(case: Case, file: SuiteFile) -> Case:
    """Fill in what the case inherits from the suite, and under `force_amp` from the reference."""
    merged: dict[str, Any] = {
        "env": file.env | case.env,
        "cwd": case.cwd or file.cwd,
        "writable": file.writable + case.writable,
        "spans_nodes": file.spans_nodes if case.spans_nodes is None else case.spans_nodes,
        "timeout": case.timeout or file.timeout or DEFAULT_TIMEOUT,
    }
    if case.force_amp and file.reference and case.command is None:
        merged |= {"command": file.reference.command, "env": file.env | file.reference.env | case.env}
        merged["writable"] += file.reference.writable
        merged["cwd"] = case.cwd or file.reference.cwd or file.cwd
    if file.recipe:
        overrides = {key: getattr(case.recipe, key) for key in case.recipe.model_fields_set} if case.recipe else {}
        merged["recipe"] = file.recipe.model_copy(update=overrides).resolved()
    return case.model_copy(update=merged)
