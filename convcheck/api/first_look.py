"""Describes a command that has no suite, and runs it as it is to learn its precision, its length and its imports.

That launch, the "first look", has all of a case's probes. So `check` can use it as the case's or the reference's run.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from convcheck.baseline.model import Noise
from convcheck.core.errors import RunError, UsageError
from convcheck.core.formats import FORMATS, main_format
from convcheck.core.secrets import Secrets
from convcheck.judge.checks.precision import explain_unkept_places, infer_precision
from convcheck.judge.checks.reproducibility import final_weights
from convcheck.judge.jobs import UNCHANGED, Jobs, Variation
from convcheck.judge.noise import measure_noise
from convcheck.judge.probe_rerun import collect_deferred_probes
from convcheck.judge.progress import Progress
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine, Placement, open_machine
from convcheck.runner.requirements import why_it_cannot_run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.advice import without_suite_advice
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case, Reference, SuiteFile
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.usage import Usage

_FEW_STEPS = 3
"""Enough steps to show that a command trains, and whether a forked process trains exactly as a new one does."""
_FORCEABLE = ("bf16", "fp16")


@dataclass(frozen=True)
class Program:
    """A training command, and the flags of `check` and `init` that have a suite key of the same name."""

    command: list[str]
    writable: Sequence[str] = ()
    timeout: float | None = None
    max_loss_gap: float | None = None
    gpus: int | None = None
    reference: list[str] | None = None
    """The command to compare with, in any precision. The default is `command`, forced into fp32 if necessary."""
    keep_fp32: list[str] = field(default_factory=list)
    accept: list[str] = field(default_factory=list)

    @property
    def secrets(self) -> Secrets:
        return Secrets([os.environ], [self.command, self.reference or []])

    @property
    def name(self) -> str:
        """The name of the command's script or module, or else of its executable."""
        words = self.command
        scripts = [Path(word).stem for word in words if word.endswith((".py", ".sh"))]
        modules = words[words.index("-m") + 1 :] if "-m" in words else []
        return (scripts or modules or [Path(words[0]).name])[0]

    @property
    def flags(self) -> list[str]:
        flags = [word for path in self.writable for word in ("--writable", path)]
        if self.timeout:
            flags += ["--timeout", f"{self.timeout:g}"]
        if self.max_loss_gap is not None:
            flags += ["--max-loss-gap", f"{100 * self.max_loss_gap:g}%"]
        if self.gpus:
            flags += ["--gpus", str(self.gpus)]
        if self.reference:
            flags += ["--reference", self.secrets.command_line(self.reference)]
        flags += [word for place in self.keep_fp32 for word in ("--keep-fp32", place)]
        return flags + [word for known in self.accept for word in ("--accept", known)]

    def make_case(self, name: str, precision: str = "fp32", force_amp: bool = False) -> Case:
        keys = {key: x for key, x in vars(self).items() if key != "reference"} | {"writable": list(self.writable)}
        return Case(name=name, precision=precision, force_amp=force_amp).model_copy(update=keys)

    def make_suite(
        self, steps: int, cases: list[Case], force_fp32: bool = False, preload: list[str] | None = None
    ) -> Suite:
        command, is_given = self.reference or self.command, bool(self.reference)
        reference = Reference(command=command, force_fp32=force_fp32 and not is_given, compare_in_fp32=is_given)
        file = SuiteFile(steps=steps, reference=reference, preload=False if preload is None else preload)
        as_case = replace(self, command=command, keep_fp32=[], accept=[]).make_case("reference")
        return Suite(Path("convcheck.yaml"), "", self.name, file, as_case, cases)


@dataclass(frozen=True)
class FirstLook:
    """One run of the unchanged command, and what it shows."""

    jobs: Jobs
    run: Run

    @property
    def steps_taken(self) -> int:
        return len(self.run.ranks[0].steps) if self.run.ranks else 0

    @property
    def has_reached_last_step(self) -> bool:
        return bool(self.run.ranks and final_weights(self.run.ranks))

    @property
    def usage(self) -> Usage:
        return Usage.load(self.run.folder)

    @property
    def precision(self) -> str:
        return infer_precision(self.run.ranks)

    @property
    def needs_forced_fp32(self) -> bool:
        return FORMATS[self.precision].is_half or self.precision == "fp8"

    def choose_forced_precisions(self, requested: Sequence[str], has_reference: bool = False) -> list[str]:
        """Choose the autocast precisions to force on the command. There are none unless it trains in fp32.

        A command that the user gave a reference for is judged as it is, unless precisions are requested.
        """
        if not self.needs_forced_fp32:
            return list(requested or (_FORCEABLE if self.precision == "fp32" and not has_reference else ()))
        if others := [x for x in requested if x != self.precision]:
            raise UsageError(
                f"The command already trains in {self.precision}, so --precision {others[0]} cannot be applied to it. "
                "Remove --precision, or give a command that trains in fp32."
            )
        return []

    def find_preload(self) -> list[str] | None:
        """Return the command's libraries that can be preloaded, or None if any fork changes training.

        A library that cannot load in the fork server, as when it writes its settings, is replaced by its dependencies.
        If preloading changes training, as when a library reads a variable that the program sets, only torch is shared.
        """
        if not self.run.ending.can_fork:
            return None
        usage = self.usage
        failed = self._run_forked(usage.imports).ending.failed_imports
        loadable = [x for name in usage.imports for x in (usage.dependencies[name] if name in failed else [name])]
        return next((preload for preload in (loadable, []) if self._trains_alike(preload)), None)

    @property
    def noise(self) -> Noise | None:
        """How two forked runs differ, or None if they do not or the command cannot be forked."""
        return self._measure_forked_noise(self.find_preload() or []) if self.run.ending.can_fork else None

    def _trains_alike(self, preload: list[str]) -> bool:
        forked = self._run_forked(preload)
        if find_run_error(forked) or forked.ending.not_preloaded:
            return False
        if (difference := measure_noise(self.run.ranks, forked.ranks)) is None:
            return True
        is_same_format = main_format(infer_precision(forked.ranks)) == main_format(self.precision)
        noise = self._measure_forked_noise(preload) if is_same_format else None
        return noise is not None and noise.explains(difference)

    def _measure_forked_noise(self, preload: list[str]) -> Noise | None:
        """Compare two forked runs. The second is made only if the first differs from the first look."""
        first = self._run_forked(preload)
        if find_run_error(first) or measure_noise(self.run.ranks, first.ranks) is None:
            return None
        second = self._run_forked(preload, attempt=1)
        return None if find_run_error(second) else measure_noise(first.ranks, second.ranks)

    def _run_forked(self, preload: list[str], attempt: int = 0) -> Run:
        steps = min(self.steps_taken, _FEW_STEPS)
        case = self.jobs.suite.cases[0]
        # The shadow step changes the last bit of a few operators, so it must run here as it did in the first look.
        probes = ProbePlan(shadow=self.jobs.probes_of(case).shadow)
        job = self.jobs.of(case, Variation(steps=steps, attempt=attempt, probes=probes))
        # A library's threads do not survive a fork, and the program may wait for them forever.
        job = replace(job, may_fork=True, preload=preload, timeout=3 * self.run.ending.seconds + 30)
        return self.jobs.machine.runs.get(job, self.jobs.folder / "+reruns" / f"forked-{job.key}")


class FirstLookFailed(RunError):
    """The command crashed, timed out or took no step."""

    def __init__(self, reason: str, look: FirstLook) -> None:
        super().__init__(reason)
        self.look = look
        """The partial run, which may still show a fault."""


@contextmanager
def open_machine_without_suite(placement: Placement, progress: Progress) -> Iterator[Machine]:
    """Open a machine whose notices and errors advise flags, and no suite keys."""
    try:
        with open_machine(placement, lambda words: progress.remark(without_suite_advice(words))) as machine:
            machine.reword = without_suite_advice
            yield machine
    except RunError as error:
        raise RunError(without_suite_advice(str(error))) from None


def prepare_first_look(program: Program, steps: int, machine: Machine, folder: Path, progress: Progress) -> Jobs:
    """Return the jobs of a suite whose one case is the command as it is, in a new process."""
    case = program.make_case("command")
    suite = program.make_suite(steps, [case])
    for subject, needs in (("command", case), ("reference", suite.reference)):
        if why := why_it_cannot_run(suite, needs, machine.hardware):
            raise UsageError(f"The {subject} cannot run here: {why}")
    return Jobs(suite, machine, folder, progress)


def take_first_look(jobs: Jobs, variation: Variation = UNCHANGED) -> FirstLook:
    """Run the command. It may finish or time out after two steps, and crash after a few."""
    look = FirstLook(jobs, jobs.rerun("look", jobs.suite.cases[0], variation))
    if reason := explain_unkept_places(look.run.ranks, is_complete=not find_run_error(look.run)):
        raise UsageError(without_suite_advice(reason))
    fewest_steps = 2 if look.run.ending.status in ("finished", "timeout") else _FEW_STEPS
    if (reason := find_run_error(look.run)) and look.steps_taken < fewest_steps:
        raise FirstLookFailed(reason, look)
    return look


def reveal_compiled_fp8(jobs: Jobs, case: Case, run: Run) -> Run:
    """Give the run the traces of its probe rerun if those have fp8. Only the shadow step sees emulated fp8."""
    if not run.ranks or not run.ranks[0].notes.get("graphs") or run.ending.status != "finished":
        return run
    traces = collect_deferred_probes(jobs, case, run)[: len(run.ranks)]
    return replace(run, ranks=traces) if traces and infer_precision(traces) == "fp8" else run


def parse_precisions(values: Sequence[str]) -> list[str]:
    """Parse the values of --precision into format names, accepting aliases such as `bfloat16`."""
    names = {spelling: name for name in _FORCEABLE for spelling in (name, *FORMATS[name].spellings)}
    words = [word for value in values for word in value.lower().replace(",", " ").split() or [value]]
    if unknown := [word for word in words if word not in names]:
        raise UsageError(f"--precision takes {' or '.join(_FORCEABLE)}, but got {unknown[0]!r}.")
    return list(dict.fromkeys(names[word] for word in words))
