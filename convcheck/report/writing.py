"""Writes the reports. One that cannot be written does not stop the others."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from convcheck.errors import UsageError
from convcheck.files import write_whole
from convcheck.report import html, junit, markdown, names, plots
from convcheck.report.stored import Stored
from convcheck.results import FORMAT, Results


def write_reports(results: Results, out: Path, final: bool = True) -> Results:
    """Returns the results with whatever could not be written among their problems. Plots wait until `final`."""
    problems: list[str] = []

    def write(path: Path, render: Callable[[], str | bytes]) -> None:
        try:
            write_whole(path, render())
        except OSError as error:
            problems.append(f"{path} cannot be written: {error.strerror}.")

    # The small ones go first, in case the disk is nearly full.
    write(out / names.RESULTS, lambda: as_json(results))
    write(out / names.JUNIT, lambda: junit.render(results, out))
    write(out / names.SUMMARY, lambda: markdown.summary(results))
    if final:
        stored = Stored(out)
        failed = [(suite, case) for suite in results.suites for case in suite.cases if case.outcome == "failed"]
        for suite, case in failed:
            if case.folder and (evidence := stored.evidence(suite, case)):
                write(out / case.folder / names.PLOT, lambda: plots.case_png(suite, case, evidence))  # noqa: B023
        if failed:
            write(out / names.JUNIT, lambda: junit.render(results, out))  # again, to attach the plots
        write(out / names.PAGE, lambda: html.render(results, stored))
        problems += stored.unreadable
    return replace(results, problems=list(dict.fromkeys(problems)))


def append_job_summary(results: Results) -> Results:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as stream:
                stream.write("\n" + markdown.summary(results, markdown.MOST_BYTES - stream.tell() - 1))
        except OSError as error:
            return replace(results, problems=[*results.problems, f"{path} cannot be written: {error.strerror}."])
    return results


def as_json(results: Results) -> str:
    return json.dumps({"format": FORMAT, "exit_code": results.exit_code, **asdict(results)}, indent=1) + "\n"


def read_results(out: Path) -> Results:
    path = out / names.RESULTS
    try:
        results = TypeAdapter(Results).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Name the --out folder of a run.") from None
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise UsageError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: it is not JSON ({error}).") from None
    if results.format > FORMAT:
        raise UsageError(f"{path} has format {results.format}. Upgrade convcheck to read it.")
    for suite in results.suites:
        named = [
            suite.baseline_copy,
            *(x for case in suite.cases for x in (case.folder, case.replay_folder, *case.probe_folders)),
        ]
        for part in filter(None, named):
            if "\0" in part or not (out / part).resolve().is_relative_to(out.resolve()):
                raise UsageError(f"{path} is damaged: it points to {part}, which is outside {out}.")
    return results
