"""Runs one case again, or its reference, in some variation, and keeps count of the time that took."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from convcheck.baseline.model import Baseline
from convcheck.core.errors import RunError
from convcheck.core.formats import band_format
from convcheck.judge.alignment import aligned
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.intent import with_intent_checked
from convcheck.judge.jobs import UNPROBED, Jobs, Variation
from convcheck.judge.replay_plan import replay_plan
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case
from convcheck.trace.reader import Trace
from convcheck.trace.watch import TwinId


class Reruns:
    def __init__(self, jobs: Jobs, baseline: Baseline, case: Case, seed: int = 0) -> None:
        self.jobs, self.baseline, self.case, self.seed = jobs, baseline, case, seed
        self.seconds: dict[Path, float] = {}
        self.twin = TwinId(band_format(case.precision), 0)
        """The first of the twins that its bands come from. The others differ only in their index."""

    def run(self, name: str, variation: Variation, case: Case | None = None) -> Run:
        run = self.jobs.rerun(name, case or self.case, replace(variation, seed=self.seed))
        self.seconds[run.folder] = run.ending.seconds
        return run

    def rerun(self, purpose: Purpose, variation: Variation, case: Case | None = None) -> Rerun:
        run = self.run(purpose.value, variation, case)
        # Probes name tensors and modules as the case does, and need no common terms.
        ranks = run.ranks if purpose is Purpose.PROBES or not run.ranks else aligned(run.ranks, self.baseline)
        return Rerun(purpose, ranks, folder=run.folder, problem=find_run_error(run))

    def required(self, purpose: Purpose, variation: Variation, case: Case | None = None) -> Rerun:
        rerun = self.rerun(purpose, variation, case)
        if rerun.problem:
            raise RunError(
                f"Its {purpose.value} run, without which it cannot be judged, did not finish. {rerun.problem}"
            )
        return rerun

    def replay_for(self, evidence: Evidence, variation: Variation = UNPROBED) -> Rerun | None:
        """The reference with that run's skipped steps and intended differences. None if it has neither."""
        plan = replay_plan(evidence)
        if not plan or not evidence.trace.applied:
            return None
        return self.required(Purpose.REPLAY, replace(variation, replay=plan), self.jobs.suite.reference)

    def evidence(self, ranks: list[Trace], case: Case | None = None) -> Evidence:
        case, file = case or self.case, self.jobs.suite.file
        intended = set(case.intended)
        if case.level == "O3":  # which means BatchNorm in half precision
            intended.add("buffers")
        ranks = aligned(ranks, self.baseline)
        limit = file.max_loss_gap if case.max_loss_gap is None else case.max_loss_gap
        settings = frozenset(intended), file.must_learn, file.deterministic
        return with_intent_checked(Evidence(ranks, self.baseline, case.precision, *settings, max_loss_gap=limit))
