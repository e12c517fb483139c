"""Renders junit.xml, in the form that Jenkins's schema allows and that GitLab and GitHub read."""

from __future__ import annotations

import os
from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import files, text

_VERDICTS = {"failed": Failure, "error": Error, "skipped": Skipped}


def render(results: Results, out: Path) -> bytes:
    root = JUnitXml("convcheck")
    for suite in results.suites:
        root.append(_build_suite(suite, results, out))
    # Set by hand: update_statistics() puts a `skipped` on the root, which the schema rejects.
    root.tests, root.failures, root.errors = len(results.cases), results.count("failed"), results.count("error")
    root._elem.set("time", f"{results.seconds:.3f}")
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + bytes(root.tostring()) + b"\n"


def _build_suite(suite: SuiteResult, results: Results, out: Path) -> TestSuite:
    element = TestSuite(text.one_line(suite.name))
    properties = {"device": results.device, "fresh_baseline": str(suite.fresh_baseline).lower()}
    if results.notices:
        properties["notices"] = " ".join(results.notices)
    for name, value in (properties | {f"baseline.{name}": value for name, value in suite.baseline.items()}).items():
        element.add_property(text.one_line(name), text.one_line(value))
    element.add_testcases([_build_case(suite, case, out) for case in suite.cases])
    element.timestamp = results.started.removesuffix("Z")
    element._elem.set("file", text.one_line(suite.file))
    element._elem.set("time", f"{sum(case.seconds for case in suite.cases):.3f}")
    return element


def _build_case(suite: SuiteResult, case: CaseResult, out: Path) -> TestCase:
    element = TestCase(text.one_line(case.name), classname=text.one_line(suite.name))
    element._elem.set("time", f"{case.seconds:.3f}")
    lines = text.describe_background(case)
    if suite.fresh_baseline:
        lines.append(text.FRESH_BASELINE)
    if case.outcome in _VERDICTS:
        first = text.details(case)[:1] if case.outcome == "failed" else []
        verdict = _VERDICTS[case.outcome](
            escape_ci_commands(": ".join([text.headline(case), *first])), case.cause and text.one_line(case.cause)
        )
        verdict.text = escape_ci_commands(text.describe_case(suite.name, case))  # GitLab reads only the body
        element.result = [verdict]
    else:
        lines.insert(0, text.describe_case(suite.name, case) if case.findings or case.fix else text.conclude(case))
    lines = list(map(escape_ci_commands, lines))
    if case.outcome == "failed" and case.folder and (plot := out / case.folder / files.PLOT).exists():
        # CI servers resolve the path against the workspace, which is where they run commands.
        path = os.path.relpath(plot) if plot.absolute().is_relative_to(Path.cwd()) else str(plot.absolute())
        lines.append(f"[[ATTACHMENT|{text.one_line(path)}]]")
    if lines:
        element.system_out = "\n".join(lines) + "\n"
    return element
