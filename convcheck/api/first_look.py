"""A first look at a command that has no suite: its precision, its pace, and what can be preloaded for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convcheck.core.errors import RunError, UsageError
from convcheck.core.formats import FORMATS
from convcheck.judge.checks import precision
from convcheck.judge.checks.reproducibility import first_difference
from convcheck.judge.jobs import UNPROBED, Jobs, Variation
from convcheck.judge.progress import Progress
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case, SuiteFile
from convcheck.trace.usage import Usage
from convcheck.trace.watch import ProbePlan

LOOK = 3
"""Steps that are enough to time one, and to show whether a fork trains as a new process does."""
_FORCEABLE = ("bf16", "fp16")


@dataclass(frozen=True)
class Program:
    """A command, and the flags that say how it is run. Each has a suite key of the same name."""

    command: list[str]
    writable: Sequence[str] = ()
    timeout: float | None = None

    @property
    def keys(self) -> dict[str, object]:
        return {"command": self.command, "writable": list(self.writable), "timeout": self.timeout}

    @property
    def flags(self) -> list[str]:
        flags = [word for path in self.writable for word in ("--writable", path)]
        return flags + (["--timeout", f"{self.timeout:g}"] if self.timeout else [])


@dataclass(frozen=True)
class Sighting:
    jobs: Jobs
    run: Run

    @property
    def taken(self) -> int:
        return len(self.run.ranks[0].steps) if self.run.ranks else 0

    @property
    def usage(self) -> Usage:
        return Usage.load(self.run.folder)

    @property
    def precision(self) -> str:
        return precision.infer_precision(self.run.ranks)

    @property
    def needs_forced_fp32(self) -> bool:
        return FORMATS[self.precision].is_half or self.precision == "fp8"

    def precisions_to_force(self, asked: Sequence[str]) -> list[str]:
        """None for a command that has mixed precision of its own."""
        if not self.needs_forced_fp32:
            return list(asked or (_FORCEABLE if self.precision == "fp32" else ()))
        if others := [x for x in asked if x != self.precision]:
            raise UsageError(
                f"The command trains in {self.precision} already, so --precision {others[0]} cannot be applied to it. "
                "Leave that out, or give the command in fp32."
            )
        return []

    def preload(self) -> list[str] | None:
        """The libraries that it imports, if a fork that has them loaded takes the very same steps."""
        if not self.run.ending.can_fork:
            return None
        imports, steps = self.usage.imports, min(self.taken, LOOK)
        job = self.jobs.of(self.jobs.suite.cases[0], replace(UNPROBED, steps=steps))
        # A library's threads do not survive a fork, and the program may wait for them for ever.
        job = replace(job, may_fork=True, preload=imports, timeout=3 * self.run.ending.seconds + 30)
        forked = self.jobs.machine.runs.get(job, self.jobs.folder / "+reruns" / f"forked-{job.key}")
        is_same = not (
            find_run_error(forked) or forked.ending.not_preloaded or first_difference(forked.ranks, self.run.ranks)
        )
        return imports if is_same else None


def forceable(given: Sequence[str]) -> list[str]:
    """The values of --precision, in any of their spellings."""
    names = {spelling: name for name in _FORCEABLE for spelling in (name, *FORMATS[name].spellings)}
    words = [word for value in given for word in value.lower().replace(",", " ").split() or [value]]
    if unknown := [word for word in words if word not in names]:
        raise UsageError(f"--precision takes {' or '.join(_FORCEABLE)}, and this is {unknown[0]!r}.")
    return list(dict.fromkeys(names[word] for word in words))


def jobs_for(program: Program, steps: int, machine: Machine, folder: Path, progress: Progress) -> Jobs:
    """Those of a suite whose one case is the command."""
    case = Case(name="command").model_copy(update=program.keys)
    suite = Suite(Path("convcheck.yaml"), "", "", SuiteFile(steps=steps), Case(name="reference"), [case])
    return Jobs(suite, machine, folder, progress)


def sight(jobs: Jobs) -> Sighting:
    """It runs as it is, in a new process. It may end sooner, by itself or by the time-out."""
    (case,), steps = jobs.suite.cases, jobs.suite.steps
    seen = Sighting(jobs, jobs.rerun("look", case, Variation(probes=ProbePlan(opaque_step=1))))
    ended_sooner = 2 <= seen.taken < steps and seen.run.ending.status in ("finished", "timeout")
    if (reason := find_run_error(seen.run)) and not ended_sooner:
        raise Unsighted(reason, seen)
    return seen


class Unsighted(RunError):
    def __init__(self, reason: str, sighting: Sighting) -> None:
        super().__init__(reason)
        self.sighting = sighting
        """What it left, which may still show a fault."""
