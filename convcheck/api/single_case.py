"""Opens one case of a suite, with its baseline, for `convcheck explain` and `convcheck audit`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from convcheck.api import output
from convcheck.baseline import store
from convcheck.baseline.model import Baseline
from convcheck.core.errors import UsageError
from convcheck.judge.jobs import Jobs
from convcheck.judge.progress import Progress
from convcheck.runner.machine import Placement, open_machine
from convcheck.runner.requirements import why_it_cannot_run
from convcheck.suite.schema import Case
from convcheck.suite.selection import load_suites, select


@contextmanager
def open_case(
    argument: str,
    k: str | None,
    choose: Callable[[list[Case]], Case],
    placement: Placement,
    folder: Path,
    progress: Progress,
) -> Iterator[tuple[Jobs, Baseline, Case]]:
    """`choose` picks one of the cases that match `k` and can run on this machine."""
    suites = load_suites([argument])
    selection = select(suites, k)
    if not selection:
        names = ", ".join(case.name for suite in suites for case in suite.cases)
        raise UsageError(f"-k {k} matches no case. The cases are {names}.")
    if len(selection) > 1:
        raise UsageError(f"{argument} contains several suites. Name one of them.")
    suite, cases = selection[0]
    with open_machine(placement, progress.remark) as machine:
        obstacles = [why_it_cannot_run(suite, case, machine.hardware) for case in cases]
        if all(obstacles):
            raise UsageError(f"{cases[0].name} cannot run here: {obstacles[0]}")
        case = choose([case for case, obstacle in zip(cases, obstacles, strict=True) if not obstacle])
        baseline = store.load_for(suite)
        with output.claim_folder(folder) as claimed:
            yield Jobs(suite, machine, claimed, progress), baseline, case
