"""Finds the suites that a command line names (files, folders or bundled suites), and the cases that -k selects."""

from __future__ import annotations

import ast
import contextlib
import glob
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from convcheck.core.errors import SuiteError, UsageError
from convcheck.suite.load import load
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case
from convcheck.suite.values import suggestion

_EXTENSIONS = (".yaml", ".yml")
_MAX_TOKENS = 200


def bundled_folder() -> Path:
    package = Path(__file__).parent.parent
    installed = package / "bundled" / "suites"
    return installed if installed.is_dir() else package.parent / "suites"


def bundled_names() -> list[str]:
    folder = bundled_folder()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.yaml"))


def load_suites(arguments: Iterable[str | os.PathLike[str]]) -> list[Suite]:
    """Load each suite once. The errors of all suites are raised together."""
    suites: dict[str, Suite] = {}
    problems = []
    for argument in (os.fspath(given) for given in arguments):
        try:
            found = _resolve_argument(argument)
        except SuiteError as error:
            problems.append(str(error))
            continue
        for path, name in found:
            try:
                suites.setdefault(os.path.realpath(path), load(path, name))
            except SuiteError as error:
                problems.append(str(error))
    distinct = _disambiguate_names(list(suites.values()))
    problems += _find_clashes(distinct)
    if problems:
        raise SuiteError("\n".join(dict.fromkeys(problems)))
    return distinct


def _disambiguate_names(suites: list[Suite]) -> list[Suite]:
    """Prefix the folder to the names of suites that would otherwise clash. Their baseline paths stay the same."""
    renamed = []
    for suite in suites:
        folders = {os.path.abspath(other.folder) for other in suites if other.name == suite.name}
        if len(folders) > 1:
            inside = os.path.relpath(suite.folder, os.path.commonpath(folders))
            file = suite.file.model_copy(update={"baseline": suite.baseline_file})
            suite = replace(suite, name=suite.name if inside == "." else f"{inside}/{suite.name}", file=file)
        renamed.append(suite)
    return renamed


def _find_clashes(suites: list[Suite]) -> Iterable[str]:
    for at, suite in enumerate(suites):
        for other in suites[:at]:
            if suite.name == other.name:
                yield f"{suite.path}: {other.path} is also named `{suite.name}`. Rename one."
            elif (
                os.path.realpath(suite.baseline_path) == os.path.realpath(other.baseline_path)
                and suite.definition() != other.definition()
            ):
                yield f"{suite.path}: {other.path} has a different reference, so the two cannot share a baseline."


def _resolve_argument(argument: str) -> list[tuple[Path, str]]:
    """Return the files that an argument stands for, each with the argument that would name it alone."""
    if os.path.exists(argument):
        return [
            (path, f"./{path}" if str(path).startswith("-") else str(path))
            for path in _list_suite_files(Path(argument))
        ]
    folder, names = bundled_folder(), bundled_names()
    wanted = argument.removesuffix(".yaml").rstrip("/")
    found = [(folder / f"{name}.yaml", name) for name in names if wanted in (name, os.path.dirname(name) or None)]
    if not found:
        nearby = [*names, *glob.glob(os.path.join(glob.escape(os.path.dirname(argument)), "*.y*ml"))]
        hint = suggestion(argument, nearby) or f" The bundled suites are {', '.join(names)}."
        raise SuiteError(f"{argument}: no such file, folder or bundled suite.{hint}")
    return found


def _list_suite_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Sub-folders are left out, so that slow suites can be kept apart in one.
    try:
        files = [x for x in path.iterdir() if not os.path.isdir(x)]
    except OSError as error:
        raise SuiteError(f"{path}: cannot be read: {error.strerror}.") from None
    found = sorted(x for x in files if x.suffix.lower() in _EXTENSIONS and not x.name.startswith("."))
    if not found:
        raise SuiteError(f"{path}: there is no .yaml or .yml file in this folder.")
    return found


def select(suites: list[Suite], expression: str | None) -> list[tuple[Suite, list[Case]]]:
    """Return the cases that -k selects, by suite. A case's exact name selects only that case."""
    if not expression or not expression.strip():
        return [(suite, suite.cases) for suite in suites]
    expression = unicodedata.normalize("NFC", expression.strip())  # case names are stored in NFC
    picked = [(x, [case for case in x.cases if expression in (case.name, f"{x.name}::{case.name}")]) for x in suites]
    if not any(cases for _, cases in picked):
        tree = _parse_expression(expression)
        picked = [(x, [case for case in x.cases if _matches(tree, f"{x.name}::{case.name}".lower())]) for x in suites]
    return [(suite, cases) for suite, cases in picked if cases]


def _parse_expression(expression: str) -> ast.expr:
    """Parse a -k expression as Python, after quoting each word as a string. The expression is never evaluated."""
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    if len(tokens) > _MAX_TOKENS:
        raise UsageError(f"-k: an expression may have at most {_MAX_TOKENS} words.")
    # The brackets keep Python from joining two neighbouring strings into one.
    source = " ".join(x if x in ("and", "or", "not", "(", ")") else f"({x.lower()!a})" for x in tokens)
    with contextlib.suppress(SyntaxError):
        tree = ast.parse(source, mode="eval").body
        if not any(isinstance(node, ast.Call | ast.Tuple) for node in ast.walk(tree)):
            return tree
    raise UsageError(f"-k {expression!r}: expected words joined by `and`, `or`, `not` and parentheses.")


def _matches(node: ast.expr, full_name: str) -> bool:
    if isinstance(node, ast.BoolOp):
        combine = all if isinstance(node.op, ast.And) else any
        return combine(_matches(operand, full_name) for operand in node.values)
    if isinstance(node, ast.UnaryOp):
        return not _matches(node.operand, full_name)
    word: str = ast.literal_eval(node)
    # A word without :: matches only the case's name, or `-k fp16` would select every case of a suite `fp16_checks`.
    return word in (full_name if "::" in word else full_name.partition("::")[2])
