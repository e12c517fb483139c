"""Finds the suites that a command line names: files, folders of them, or bundled suites."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from convcheck.core.errors import SuiteError
from convcheck.suite.load import load
from convcheck.suite.model import Suite
from convcheck.suite.values import suggestion

_ENDINGS = (".yaml", ".yml")


def bundled_folder() -> Path:
    package = Path(__file__).parent.parent
    installed = package / "bundled" / "suites"
    return installed if installed.is_dir() else package.parent / "suites"


def bundled_names() -> list[str]:
    folder = bundled_folder()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.yaml"))


def load_all(arguments: Iterable[str | os.PathLike[str]]) -> list[Suite]:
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
