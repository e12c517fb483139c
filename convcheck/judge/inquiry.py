"""Gathers the evidence on one run. A healthy run needs little; each kind of failure has a rerun that explains it."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from convcheck.baseline.bands import band_format
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.model import Baseline
from convcheck.checks import finite, imitation, precision, scaling, stability
from convcheck.checks.alignment import aligned
from convcheck.checks.diagnosis import FROM_BANDS
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked
from convcheck.checks.intent import with_intent_checked
from convcheck.errors import RunError
from convcheck.judge.endings import problem
from convcheck.judge.jobs import Jobs
from convcheck.judge.runs import Run
from convcheck.suite.schema import Case
from convcheck.trace.events import Headroom, Unprobed
from convcheck.trace.reader import Trace
from convcheck.trace.signals import Signals, signals_of

# What a program that does not repeat would seem to suffer from.
_MAY_BE_CHANCE = (*FROM_BANDS, "starting-weights", "data", "missing-gradient", "schedule", "weights-differ", "resume")
_WITNESSES = 3


class Inquiry:
    def __init__(self, jobs: Jobs, baseline: Baseline, case: Case, seed: int = 0) -> None:
        self.jobs, self.baseline, self.case, self.seed = jobs, baseline, case, seed
        self.replay_folder: Path | None = None
        self.probe_folders: list[Path] = []
        self.not_checked: list[NotChecked] = []
        self.seconds: dict[Path, float] = {}

    def rerun(self, purpose: str, case: Case | None = None, attempt: int = 0, **watch: Any) -> Run:
        run = self.jobs.rerun(purpose, case or self.case, attempt, seed=self.seed, **watch)
        self.seconds[run.folder] = run.ending.seconds
        return run

    def evidence(self, ranks: list[Trace], case: Case | None = None) -> Evidence:
        case = case or self.case
        intended = {*case.intended, *["buffers"] * (case.level == "O3")}  # O3 means BatchNorm in half precision
        file, ranks = self.jobs.suite.file, aligned(ranks, self.baseline)
        evidence = Evidence(
            ranks, self.baseline, case.precision, frozenset(intended), file.must_learn, file.deterministic
        )
        return with_intent_checked(evidence)

    def _whole(self, purpose: str, case: Case | None = None, attempt: int = 0, **watch: Any) -> list[Trace] | None:
        run = self.rerun(purpose, case, attempt, **watch)
        return None if problem(run) else aligned(run.ranks, self.baseline)

    def _required(self, purpose: str, case: Case, attempt: int = 0, **watch: Any) -> Run:
        run = self.rerun(purpose, case, attempt, **watch)
        if reason := problem(run):
            raise RunError(f"Its {purpose} run, without which it cannot be judged, did not finish. {reason}")
        return run

    def _replay(self, evidence: Evidence, **watch: Any) -> tuple[Signals | None, Path | None]:
        plan = imitation.replay_plan(evidence)
        if not plan or not evidence.trace.applied:
            return None, None
        run = self._required("replay", self.jobs.suite.reference, replay=plan, probe_steps=[], **watch)
        return signals_of(aligned(run.ranks, self.baseline), self.baseline.steps), run.folder

    def routine(self, evidence: Evidence) -> Evidence:
        """What every verdict on this run needs."""
        case, trace = self.case, evidence.trace
        replay, self.replay_folder = self._replay(evidence)
        evidence = replace(evidence, replay=replay)
        if any(probe.rerun for probe in trace.probed(Unprobed)):
            settled = trace.applied[0].step if trace.applied else 1
            last = max(len(trace.steps), 1)
            evidence = self._with_probes(
                evidence, plain=True, steps=last, probe_steps=sorted({1, settled, last}), due=True
            )
        if case.resume_at:
            unbroken = case.model_copy(
                update={"resume_at": None, "plant": case.plant.model_copy(update={"forget": None})}
            )
            evidence = replace(evidence, uninterrupted=self.evidence(self._required("unbroken", unbroken).ranks).ranks)
        if case.repeat:
            evidence = replace(evidence, repeat=self.evidence(self._required("repeat", case, attempt=1).ranks).ranks)
        if case.same_as:
            other = self.jobs.run(self.jobs.suite.case(case.same_as))
            if reason := problem(other):
                raise RunError(f"`{case.same_as}`, which it must equal, did not finish. {reason}")
            evidence = replace(evidence, same_as=(case.same_as, other.ranks))
        return evidence

    def _with_probes(self, evidence: Evidence, due: bool = False, **watch: Any) -> Evidence:
        """Unless they are `due`, they only explain a failure."""
        run = self.rerun("probe", **watch)
        if due and (reason := problem(run)):
            self.not_checked.append(NotChecked("probes", f"their rerun did not finish: {reason.splitlines()[0]}", True))
        self.probe_folders.append(run.folder)
        return replace(evidence, probe_reruns=[*evidence.probe_reruns, *run.ranks])

    def about_instability(self, evidence: Evidence) -> Evidence:
        """Where a value stopped being finite, and whether that happens in fp32 too."""
        spoilt, skips = finite.spoilt(evidence.ranks), scaling.hopeless_skips(evidence.trace)
        if steps := [x.step for x in spoilt if x.kind in ("loss", "gradient", "update")] or [x.step for x in skips]:
            step = max(steps[0], 1)
            watched = self._watched_closely(evidence, step)
            origin = finite.origin_of(watched)[0]
            if skips and step == skips[0].step and origin and origin.phase == "backward" and origin.overflow:
                # A plain overflow may hide the lasting fault. At the last skip the scale is lowest.
                step = skips[-1].step
                watched = self._watched_closely(evidence, step)
            evidence = watched
            if evidence.precision == "fp16" and all(probe.step != step for probe in evidence.probed(Headroom)):
                evidence = self._with_probes(evidence, plain=True, steps=step, probe_steps=[step])
        if skips or stability.failing_step(evidence.ranks):
            evidence = replace(evidence, in_fp32=self._in_fp32(evidence))
        return evidence

    def _watched_closely(self, evidence: Evidence, step: int) -> Evidence:
        return self._with_probes(evidence, plain=True, steps=step, probe_steps=[], origin_step=step)

    def _in_fp32(self, evidence: Evidence) -> list[Trace] | None:
        if self.case.precision == "fp32":
            return evidence.ranks
        if self.case.command:
            ranks = self._whole("fp32", fp32=True, tf32="never", probe_steps=[])
        else:
            order = [step for step in self.case.resolved_order if step != "half"]
            plain = {"precision": "fp32", "level": None, "loss_scale": None, "order": order}
            ranks = self._whole("fp32", self.case.model_copy(update=plain), probe_steps=[])
        # A program that casts its model by hand cannot be switched to fp32 from outside.
        return ranks if ranks and set(precision.shares(ranks[0].records)) <= {"fp32"} else None

    def witnessed(self, evidence: Evidence) -> Evidence:
        """A run that left its bands is run again under other rounding, to tell a fault from chance."""
        first = evidence.comparison.first
        if first is None:
            return evidence
        # A real fault is confirmed at its first step, which is usually early and so costs little.
        for steps in sorted({first.step, self.baseline.steps}):
            witness = functools.partial(self._witness, evidence, steps)
            heard = replace(evidence, witnesses=self.jobs.machine.map(witness, range(_WITNESSES)))
            if any(departure.step <= steps for departure in heard.comparison.departures):
                break
        return heard

    def _witness(self, accused: Evidence, steps: int, index: int) -> Comparison:
        precision = accused.precision
        noise: dict[str, Any] = {"steps": steps, "twin_format": band_format(precision)}
        ranks = self.rerun("witness", probe_steps=[], twin_index=-1 - index, **noise).ranks
        # One that never overflows cannot speak for a run that did: the fault may lie in how a step is skipped.
        skipped = any(record.skipped for record in accused.trace.records if record.step <= steps)
        if not ranks or (skipped and not any(record.skipped for record in ranks[0].records)):
            return Comparison({}, {})
        evidence = replace(self.evidence(ranks), precision=precision)
        replay = self._replay(evidence, twin_index=-1 - index - _WITNESSES, **noise)[0]
        return replace(evidence, replay=replay).comparison

    def about_chance(self, evidence: Evidence, lead: Finding) -> Evidence:
        """Whether it repeats."""
        if lead.cause in _MAY_BE_CHANCE and self.jobs.suite.file.deterministic and not evidence.repeat:
            steps = min((lead.step or self.baseline.steps) + 1, self.baseline.steps)
            again = self.rerun("repeat", attempt=1, steps=steps, probe_steps=[]).ranks
            evidence = replace(evidence, repeat=aligned(again, self.baseline) if again else None)
        return evidence

    def about_compiler(self, evidence: Evidence) -> Evidence:
        """Whether it fails in eager mode too, and which module goes wrong when it is compiled alone."""
        if evidence.trace.notes.get("graphs") and (eager := self._whole("eager", plain=True, probe_steps=[])):
            evidence = replace(evidence, eager=eager, eager_replay=self._replay(self.evidence(eager))[0])
            if stability.failing_step(eager) is None:
                evidence = self._with_probes(evidence, plain=True, compile_modules=True, steps=1, probe_steps=[1])
        return evidence
