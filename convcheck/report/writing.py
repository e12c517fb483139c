"""Writes all reports of a run into its output folder. A report that cannot be written does not stop the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from convcheck.core.files import write_atomically
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import charts, files, html, junit, markdown, results_json
from convcheck.report.stored import Stored


def write_reports(results: Results, out: Path, final: bool = True, unwritten: Sequence[str] = ()) -> Results:
    """Write the reports, and return the results with any write errors in their `problems`.

    This is also called after each case, so that a killed run leaves reports. Plots and the page wait until `final`.
    `unwritten` describes files that the caller itself failed to write.
    """
    problems = list(unwritten)
    stored = Stored(out)
    results = replace(results, problems=[])  # drop the problems of an earlier call

    def write(path: Path, render: Callable[[], str | bytes | None]) -> None:
        try:
            if (content := render()) is not None:
                write_atomically(path, content)
        except OSError as error:
            problems.append(f"{path} cannot be written: {error.strerror}.")
        except Exception as error:  # an unusual trace must not cost a run its verdict or its other reports
            problems.append(
                f"Internal error while writing {path}: {type(error).__name__}: {error}. Please report this."
            )

    # The small files go first, in case the disk is nearly full.
    write(out / files.RESULTS, lambda: results_json.render(results))
    write(out / files.JUNIT, lambda: junit.render(results, out))
    write(out / files.SUMMARY, lambda: markdown.summary(results))
    if final:
        failed = [(suite, case) for suite in results.suites for case in suite.cases if case.outcome == "failed"]
        for suite, case in failed:
            if case.folder:
                write(out / case.folder / files.PLOT, partial(_plot_failure, stored, suite, case))
        if failed:
            write(out / files.JUNIT, lambda: junit.render(results, out))  # again, to attach the plots
        write(out / files.PAGE, lambda: html.render(replace(results, problems=problems), stored))
    results = replace(results, problems=list(dict.fromkeys(problems + stored.problems)))
    if results.problems:
        write(out / files.RESULTS, lambda: results_json.render(results))  # again, since problems change the exit code
    return results


def _plot_failure(stored: Stored, suite: SuiteResult, case: CaseResult) -> bytes | None:
    if curves := stored.log_curves(suite, case):
        plotted = charts.chart_log(case, curves)
    elif evidence := stored.evidence(suite, case):
        plotted = charts.chart_case_briefly(case, evidence)
    else:
        return None
    from convcheck.report.drawing import png  # imports matplotlib

    return png.plot_case(suite.name, case, plotted)


def append_job_summary(results: Results) -> Results:
    """Add the Markdown summary to the job's page, when running under GitHub Actions."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as stream:
                # GitHub's limit is on the whole file, which earlier commands of the step may have written to.
                room = markdown.MAX_BYTES - os.fstat(stream.fileno()).st_size - 1
                if summary := markdown.summary(results, room):
                    stream.write(f"\n{summary}")
        except OSError as error:
            return replace(results, problems=[*results.problems, f"{path} cannot be written: {error.strerror}."])
    return results
