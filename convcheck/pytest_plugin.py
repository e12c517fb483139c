"""The pytest plugin, which collects each case of a suite as a test.

pytest loads this file in every project that has convcheck installed, so the rest (pytest_items.py) is imported only
when a suite is found.
"""

from __future__ import annotations

import fnmatch
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "convcheck_suites",
        "file patterns of convcheck suites; a suite named on the command line is always collected",
        type="args",
        default=["convcheck.yaml", "convcheck_*.yaml", "*.convcheck.yaml"],
    )
    group = parser.getgroup("convcheck")
    group.addoption("--convcheck-device", default="auto", choices=("auto", "cpu", "cuda"), help="where cases train")
    group.addoption("--convcheck-out", default="convcheck-out", metavar="DIR", help="folder for traces and logs")
    group.addoption("--convcheck-strict", action="store_true", help="fail on skipped cases and missing checks")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix not in (".yaml", ".yml"):
        return None
    patterns = parent.config.getini("convcheck_suites")
    matches = any(fnmatch.fnmatch(file_path.name, x) or file_path.match(x) for x in patterns)
    if not matches and not (parent.session.isinitpath(file_path) and _looks_like_a_suite(file_path)):
        return None
    from convcheck.pytest_items import SuiteCollector

    return SuiteCollector.from_parent(parent, path=file_path)


def _looks_like_a_suite(path: Path) -> bool:
    """Test the content, because other plugins collect YAML files too. Dropping NUL bytes lets UTF-16 match."""
    content = path.read_bytes().replace(b"\0", b"")
    return b"steps" in content and (b"recipe" in content or b"reference" in content)
