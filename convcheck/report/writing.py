"""Writes the reports. One that cannot be written does not stop the others."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from convcheck.core.errors import UsageError
from convcheck.core.files import write_whole
from convcheck.core.results import FORMAT, CaseResult, NoteKind, Results, SuiteResult
from convcheck.report import html, junit, markdown, names, plots
from convcheck.report.stored import Stored


def write_reports(results: Results, out: Path, final: bool = True, unwritten: Sequence[str] = ()) -> Results:
    """Returns the results with whatever could not be written among their problems. Plots wait until `final`."""
    problems = list(unwritten)
    stored = Stored(out)
    results = replace(results, problems=[])  # those of an earlier writing

    def write(path: Path, render: Callable[[], str | bytes | None]) -> None:
        try:
            if (content := render()) is not None:
                write_whole(path, content)
        except OSError as error:
            problems.append(f"{path} cannot be written: {error.strerror}.")
        except Exception as error:  # an odd trace must not cost a run its verdict, or its other reports
            fault = f"{type(error).__name__}: {error}"
            problems.append(f"convcheck itself broke while writing {path}: {fault}. Please report this.")

    def plot(suite: SuiteResult, case: CaseResult) -> bytes | None:
        if charts := stored.log(suite, case):
            return plots.log_png(suite, case, charts)
        evidence = stored.evidence(suite, case)
        return plots.case_png(suite, case, evidence) if evidence else None

    # The small ones go first, in case the disk is nearly full.
    write(out / names.RESULTS, lambda: as_json(results))
    write(out / names.JUNIT, lambda: junit.render(results, out))
    write(out / names.SUMMARY, lambda: markdown.summary(results))
    if final:
        failed = [(suite, case) for suite in results.suites for case in suite.cases if case.outcome == "failed"]
        for suite, case in failed:
            if case.folder:
                write(out / case.folder / names.PLOT, partial(plot, suite, case))
        if failed:
            write(out / names.JUNIT, lambda: junit.render(results, out))  # again, to attach the plots
        write(out / names.PAGE, lambda: html.render(replace(results, problems=problems), stored))
    results = replace(results, problems=list(dict.fromkeys(problems + stored.unreadable)))
    if results.problems:
        write(out / names.RESULTS, lambda: as_json(results))  # again, since they bear on its exit code
    return results


def append_job_summary(results: Results) -> Results:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as stream:
                # GitHub's limit is on the whole file, which earlier commands of the step may have written to.
                room = markdown.MOST_BYTES - os.fstat(stream.fileno()).st_size - 1
                if summary := markdown.summary(results, room):
                    stream.write(f"\n{summary}")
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
            *(x for case in suite.cases for x in case.twin_folders),
        ]
        for part in filter(None, named):
            if "\0" in part or not (out / part).resolve().is_relative_to(out.resolve()):
                raise UsageError(f"{path} is damaged: it points to {part}, which is outside {out}.")
    return replace(results, suites=[replace(x, cases=list(map(_with_note_kinds, x.cases))) for x in results.suites])


def _with_note_kinds(case: CaseResult) -> CaseResult:
    """Release 0.1.0 stored notes without their kinds. These are its words for those that reports pick out."""
    if case.note_kinds:
        return case
    words: dict[str, NoteKind] = {
        "Bit-identical": "identical",
        "XLA compiled": "xla",
        "seeds fail": "seeds",
        "precision kernels": "kernels",
    }
    return replace(case, note_kinds=[next((words[x] for x in words if x in note), "other") for note in case.notes])
