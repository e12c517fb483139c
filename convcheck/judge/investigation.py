"""The state of one case while it is judged, and the loop that runs experiments on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from convcheck.baseline.model import Baseline
from convcheck.core.errors import RunError
from convcheck.core.results import Note
from convcheck.judge.alignment import aligned, with_reference_names
from convcheck.judge.checks.precision import is_really_fp32, list_fp32_modules
from convcheck.judge.diagnosis import Diagnosis, Tier, diagnose
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.intent import verify_intent
from convcheck.judge.jobs import UNPROBED, Jobs, Variation
from convcheck.judge.replay_plan import needs_replay, replay_plan
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import TwinId


class Experiment:
    """One or more further runs that a verdict may need. Subclasses are listed in `experiments/__init__.py`."""

    only_explains = False
    """Whether the experiment only adds detail to a failure, and cannot change the outcome."""
    needs_baseline = True
    """Whether the experiment is left out for a case that has no reference."""

    def is_needed(self, investigation: Investigation) -> bool:
        raise NotImplementedError

    def run(self, investigation: Investigation) -> None:
        """Make the runs, and add what they show to the investigation. Raise RunError if the case cannot be judged."""
        raise NotImplementedError


@dataclass
class Investigation:
    jobs: Jobs
    baseline: Baseline | None
    case: Case
    ranks: list[Trace]
    """The traces of the case's own run."""
    tiers: tuple[Tier, ...] | None = None
    """The checks to run. The default is all that the baseline allows."""
    seed: int = 0
    seconds: dict[Path, float] = field(default_factory=dict)
    """The duration of each run that the verdict used, by folder, so that a cached run counts once."""
    notes: list[Note] = field(default_factory=list)
    own_twin: TwinId | None = None
    """The first of the twins that were made for this case, if the baseline's twins did not apply to it."""
    twin_folders: list[Path] = field(default_factory=list)
    failed_seeds: list[int] | None = None
    """None unless further seeds were run."""
    replays_overflows: bool = False
    """Whether replays have non-finite gradients at the skipped steps, because the program reacts to those."""

    @cached_property
    def evidence(self) -> Evidence:
        return self.evidence_for(self.ranks)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.evidence, self.tiers)

    @property
    def twin(self) -> TwinId:
        """The first of the twins that the bands come from. The others differ only in their index."""
        return self.own_twin or TwinId(self.evidence.band_format, 0, exact=list_fp32_modules(self.evidence))

    @property
    def compares_in_fp32(self) -> bool:
        """Whether a case that stays in its bands must also compute what the reference does when both run in fp32."""
        reference = self.jobs.suite.file.reference
        if reference is None or reference.compare_in_fp32 is None:
            return self.evidence.reference_precision != "fp32"
        return reference.compare_in_fp32

    def run_experiments(self, experiments: Sequence[Experiment]) -> None:
        for experiment in () if self.jobs.quick else experiments:
            baseline = self.baseline
            if (baseline or not experiment.needs_baseline) and experiment.is_needed(self):
                experiment.run(self)
            if self.baseline is not baseline:
                # Earlier results depend on the old bands. Starting again is cheap, because finished jobs are cached.
                self.run_experiments([x for x in experiments if x is not experiment])
                return

    def add(self, *reruns: Rerun) -> None:
        self.evidence = self.evidence.with_reruns(list(reruns))
        vars(self).pop("diagnosis", None)

    def use_baseline(self, baseline: Baseline) -> None:
        """Judge the case by another baseline, and forget the reruns so far."""
        self.baseline = baseline
        self.evidence = self.evidence_for(self.ranks)
        vars(self).pop("diagnosis", None)

    def evidence_for(self, ranks: list[Trace]) -> Evidence:
        """Build the evidence for one run of this case, with no reruns."""
        case, file = self.case, self.jobs.suite.file
        intended = set(case.intended)
        if case.level == "O3":  # apex's O3 keeps BatchNorm in half precision
            intended.add("buffers")
        evidence = Evidence(
            aligned(ranks, self.baseline) if self.baseline else ranks,
            self.baseline,
            self.baseline.precision if self.baseline and case is self.jobs.suite.reference else case.precision,
            intended=frozenset(intended),
            accepted=tuple(case.accept),
            must_learn=file.must_learn,
            deterministic=file.deterministic,
            max_loss_gap=file.max_loss_gap if case.max_loss_gap is None else case.max_loss_gap,
        )
        return verify_intent(evidence)

    def run(self, name: str, variation: Variation, case: Case | None = None) -> Run:
        """Run a variation of this case, or of another such as the reference. `name` labels its folder."""
        run = self.jobs.rerun(name, case or self.case, replace(variation, seed=self.seed))
        self.seconds[run.folder] = run.ending.seconds
        return run

    def rerun(self, purpose: Purpose, variation: Variation, case: Case | None = None) -> Rerun:
        """Like `run`, but return the traces in the form that checks read."""
        run = self.run(purpose.value, variation, case)
        # Probes report the case's own losses and optimizers, so only the names of their tensors are changed.
        align = with_reference_names if purpose is Purpose.PROBES else aligned
        ranks = align(run.ranks, self.baseline) if run.ranks and self.baseline else run.ranks
        return Rerun(purpose, ranks, folder=run.folder, problem=find_run_error(run))

    def required_rerun(self, purpose: Purpose, variation: Variation, case: Case | None = None) -> Rerun:
        return _require_finished(self.rerun(purpose, variation, case))

    def replay_for(self, evidence: Evidence, variation: Variation = UNPROBED) -> Rerun | None:
        """Run the reference with the skipped steps and intended differences of a run. Return None if it has none."""
        if not needs_replay(evidence):
            return None
        # A replay can add skips, but cannot make an overflowed step finite. In fp32 the reference has none of its own.
        plan = replay_plan(evidence, self.replays_overflows)
        variation = replace(variation, replay=plan, force_fp32=evidence.reference_skips)
        replay = self.rerun(Purpose.REPLAY, variation, self.jobs.suite.reference)
        if variation.force_fp32 and (replay.problem or not is_really_fp32(replay.ranks)):
            raise RunError(
                "This case is not comparable with the reference, which skips steps. Replaying the case's own steps "
                "needs the reference in fp32, and forcing that failed.\nStart both from a loss scale that is low "
                "enough to skip no step."
            )
        return _require_finished(replay)


def _require_finished(rerun: Rerun) -> Rerun:
    if rerun.problem:
        raise RunError(
            f"The verdict needs a further run ({rerun.purpose.value}), and that run did not finish. {rerun.problem}"
        )
    return rerun
