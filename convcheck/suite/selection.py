"""Finds the suites that a command line names: files, folders of them, or bundled suites."""

from __future__ import annotations

import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from convcheck.core.errors import SuiteError, UsageError
from convcheck.suite.load import load
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case
from convcheck.suite.values import suggestion

_ENDINGS = (".yaml", ".yml")


def bundled_folder() -> Path:
    package = Path(__file__).parent.parent
    installed = package / "bundled" / "suites"
    return installed if installed.is_dir() else package.parent / "suites"


def bundled_names() -> list[str]:
    folder = bundled_folder()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.yaml"))


def load_suites(arguments: Iterable[str | os.PathLike[str]]) -> list[Suite]:
    suites: dict[str, Suite] = {}
    problems = []
    for argument in (os.fspath(given) for given in arguments):
        try:
            found = _find(argument)
        except SuiteError as error:
            problems.append(str(error))
            continue
        for path, name in found:
            try:
                suites.setdefault(os.path.realpath(path), load(path, name))
            except SuiteError as error:
                problems.append(str(error))
    told_apart = _told_apart(list(suites.values()))
    problems += _clashes(told_apart)
    if problems:
        raise SuiteError("\n".join(dict.fromkeys(problems)))
    return told_apart


def _told_apart(suites: list[Suite]) -> list[Suite]:
    """Suites of one name in different folders get their folders' names in front. Their baselines do not move."""
    renamed = []
    for suite in suites:
        folders = {os.path.abspath(other.folder) for other in suites if other.name == suite.name}
        if len(folders) > 1:
            inside = os.path.relpath(suite.folder, os.path.commonpath(folders))
            file = suite.file.model_copy(update={"baseline": suite.baseline_file})
            suite = replace(suite, name=suite.name if inside == "." else f"{inside}/{suite.name}", file=file)
        renamed.append(suite)
    return renamed


def _clashes(suites: list[Suite]) -> Iterable[str]:
    for at, suite in enumerate(suites):
        for other in suites[:at]:
            if suite.name == other.name:
                yield f"{suite.path}: the name `{suite.name}` is also that of {other.path}. Rename one."
            elif (
                os.path.realpath(suite.baseline_path) == os.path.realpath(other.baseline_path)
                and suite.definition() != other.definition()
            ):
                yield f"{suite.path}: {other.path} has another reference, so the two cannot share a baseline."


def _find(argument: str) -> list[tuple[Path, str]]:
    if os.path.exists(argument):
        return [(path, f"./{path}" if str(path).startswith("-") else str(path)) for path in _files(Path(argument))]
    folder, names = bundled_folder(), bundled_names()
    wanted = argument.removesuffix(".yaml").rstrip("/")
    found = [(folder / f"{name}.yaml", name) for name in names if wanted in (name, os.path.dirname(name) or None)]
    if not found:
        nearby = [*names, *glob.glob(os.path.join(glob.escape(os.path.dirname(argument)), "*.y*ml"))]
        hint = suggestion(argument, nearby) or f" The bundled suites are {', '.join(names)}."
        raise SuiteError(f"{argument}: no such file, folder or bundled suite.{hint}")
    return found


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Sub-folders are left out, so that costly suites can be kept in one.
    try:
        files = [x for x in path.iterdir() if not os.path.isdir(x)]
    except OSError as error:
        raise SuiteError(f"{path}: cannot be read: {error.strerror}.") from None
    found = sorted(x for x in files if x.suffix.lower() in _ENDINGS and not x.name.startswith("."))
    if not found:
        raise SuiteError(f"{path}: there is no .yaml or .yml file in this folder.")
    return found


Test = Callable[[str], bool]


def select(suites: list[Suite], expression: str | None) -> list[tuple[Suite, list[Case]]]:
    """The suites that have a selected case. A case's whole name picks that case alone."""
    if not expression or not expression.strip():
        return [(suite, suite.cases) for suite in suites]
    expression = unicodedata.normalize("NFC", expression.strip())  # as names are
    picked = [(x, [case for case in x.cases if expression in (case.name, f"{x.name}::{case.name}")]) for x in suites]
    if not any(cases for _, cases in picked):
        test = _Parser(expression).parse()
        picked = [(x, [case for case in x.cases if test(f"{x.name}::{case.name}".lower())]) for x in suites]
    return [(suite, cases) for suite, cases in picked if cases]


class _Parser:
    def __init__(self, expression: str) -> None:
        self._tokens = re.findall(r"[()]|[^\s()]+", expression)
        self._error = UsageError(f"-k {expression!r}: expected words joined by and, or, not and brackets.")
        if len(self._tokens) > 200:
            raise UsageError("-k: an expression may have at most 200 words.")

    def parse(self) -> Test:
        test = self._any()
        if self._tokens:
            raise self._error
        return test

    def _take(self, token: str) -> bool:
        return self._tokens[:1] == [token] and bool(self._tokens.pop(0))

    def _any(self) -> Test:
        tests = [self._all()]
        while self._take("or"):
            tests.append(self._all())
        return lambda name: any(test(name) for test in tests)

    def _all(self) -> Test:
        tests = [self._one()]
        while self._take("and"):
            tests.append(self._one())
        return lambda name: all(test(name) for test in tests)

    def _one(self) -> Test:
        if self._take("not"):
            negated = self._one()
            return lambda name: not negated(name)
        if self._take("("):
            inner = self._any()
            if not self._take(")"):
                raise self._error
            return inner
        if not self._tokens or self._tokens[0] in ("and", "or", ")"):
            raise self._error
        word = self._tokens.pop(0).lower()
        # A bare word looks at the case's name only, or `-k fp16` would pick all of a suite called fp16_checks.
        return lambda name: word in (name if "::" in word else name.partition("::")[2])
