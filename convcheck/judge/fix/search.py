"""Turns a finding into a plan of trials, and launches the program until the search has its answer."""

from __future__ import annotations

import linecache
import math
import os
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace

from convcheck.core.findings import Finding, NotChecked, percent, some
from convcheck.core.places import LinePlace, parse_place
from convcheck.core.results import KeptPlace
from convcheck.judge.checks.format_cost import check_loss_gap, harmless_floor, loss_gaps
from convcheck.judge.evidence import Evidence
from convcheck.judge.fix.candidates import (
    Suspect,
    calls_model,
    find_block,
    find_scope,
    join_adjacent,
    list_candidates,
    name_group,
)
from convcheck.judge.jobs import Jobs, Variation
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.schema import Case
from convcheck.trace.folder import FAULT
from convcheck.trace.reader import read_run
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.search import Measure, SearchPlan, Survey, Trial, advance, group_figures
from convcheck.trace.shadow_events import Deviation

_MOST_TRIALS, _MOST_LAUNCHES = 80, 24
_HARMLESS_ERROR = 0.02
"""No local error below this fails a case by itself."""
_FALL_OF_GAP = 10
"""A fix must lower a loss gap at least this many times, even if less would pass the check."""
_SECONDS_BETWEEN_READS = 2
_FIGURES = {"floor": "the estimated loss gap", "gap": "the loss gap", "error": "the largest local error"}


@dataclass
class Search:
    """Finds the places for one case's findings."""

    jobs: Jobs
    case: Case
    earlier_trials: int = 0
    """The number of trials that earlier searches made for this case."""
    trials: list[Trial] = field(default_factory=list)
    is_transformers: bool = False
    model_calls: list[str] = field(default_factory=list)
    """The places found whose lines call a whole model. They are found only if keeping that model is not enough."""

    def find_places(self, findings: list[Finding], evidence: Evidence) -> list[KeptPlace]:
        if findings[0].cause == "lost-updates":  # an optimizer often creates its state where it updates it
            scopes = dict.fromkeys(find_scope(x.source, self._read) for x in findings if x.source)
            return [self.describe(scope) for scope in scopes if scope]
        if findings[0].depends_on_dtype:  # the check has already made the trial, on the module's fp32 copy
            return [self.describe(x.where, [(x.where, x.source)]) for x in findings if x.where and x.depends_on_dtype]
        if (planned := plan_search(findings, evidence)) and (survey := self._take_survey()):
            plan, suspects = planned
            narrow, wide = list_candidates(suspects, survey, self._read)
            plan = replace(plan, narrow=narrow, wide=wide)
            if places := self._run_trials(plan):
                self.model_calls = [_shorten(x) for x in places if calls_model(x, survey)]
                return [self._describe_group(plan, group, places, suspects) for group in join_adjacent(places)]
        # A single step cannot show a cast at set-up, or a fault in the optimizer or in evaluation.
        self.jobs.progress.remark(
            f"Trials found no place for {self.case.name}, so those that the check names are tried."
        )
        named = dict.fromkeys(x.source or _find_module(x.where, evidence) for x in findings)
        return [self.describe(place) for place in named if place]

    def _take_survey(self) -> Survey | None:
        run = self.jobs.rerun("survey", self.case, Variation(steps=1, eager=True, probes=ProbePlan(survey=True)))
        surveys = [x for trace in run.ranks[:1] for x in trace.probed(Survey)]
        self.is_transformers = any(x.is_transformers for x in surveys)
        return surveys[-1] if surveys else None

    def _run_trials(self, plan: SearchPlan) -> list[str]:
        for _ in range(_MOST_LAUNCHES):
            run = self._launch(replace(plan, known=list(self.trials)))
            if (due := advance(plan, self.trials)).is_answer:
                return due.places
            if (run.folder / FAULT).exists():  # convcheck's own error says nothing about the places
                self.jobs.progress.remark(str(find_run_error(run)))
                break
            if run.ending.status != "finished" and run.ranks and len(run.ranks[0].steps) + 1 >= plan.first_step:
                self._add(plan, Trial(places=due.places, figure=math.inf))  # a program may exit on a NaN
            elif len(self.trials) >= _MOST_TRIALS or not any(x.probed(Trial) for x in run.ranks):
                break
        return []

    def _launch(self, plan: SearchPlan) -> Run:
        """Run the program, and report each trial as soon as it is in the trace."""
        steps = list(range(plan.first_step, plan.first_step + _MOST_TRIALS - len(plan.known)))
        probes = {
            "non-finite": ProbePlan(),
            "error": ProbePlan(shadow_steps=steps),
        }.get(plan.measure, ProbePlan(shadow_steps=[0], gap_steps=steps))  # step 0 only starts the shadow step
        variation = Variation(steps=max(steps, default=1), eager=True, probes=probes, search=plan)
        folder = self.jobs.folder_of_rerun("trials", self.jobs.of(self.case, variation))
        (future,) = self.jobs.machine.start(lambda x: self.jobs.rerun("trials", self.case, x), [variation])
        while True:
            is_done = bool(wait([future], _SECONDS_BETWEEN_READS).done)
            for trace in (future.result().ranks if is_done else read_run(folder))[:1]:
                for trial in trace.probed(Trial)[len(self.trials) - len(plan.known) :]:
                    self._add(plan, trial)
            if is_done:
                return future.result()

    def _add(self, plan: SearchPlan, trial: Trial) -> None:
        again = ", on another batch" if any(x.places == trial.places for x in self.trials) else ""
        self.trials.append(trial)
        places = [f"`{_shorten(x)}`" for x in (*self.case.keep_fp32, *trial.places)]
        kept = f"with {some(places, 3)} in fp32" if places else "as it is"
        seen = describe_figure(plan.measure, trial.figure)
        line = f"Trial {self.earlier_trials + len(self.trials)} for {self.case.name}, {kept}{again}: {seen}."
        self.jobs.progress.remark(self.jobs.suite.secrets.hidden_in_prose(line))

    def _describe_group(
        self, plan: SearchPlan, group: list[str], places: list[str], suspects: list[Suspect]
    ) -> KeptPlace:
        measured, kept = group_figures(self.trials), frozenset(places)
        before = describe_figure(plan.measure, max(x for place in group for x in measured[kept - {place}]))
        after = describe_figure(plan.measure, max(measured[kept]))
        figures = f"In a trial without this place, {before}. With it, {after}."
        return replace(self.describe(name_group(group), suspects), figures=figures)

    def describe(self, text: str, suspects: Sequence[Suspect] = ()) -> KeptPlace:
        """Quote the lines of a place."""
        if isinstance(place := parse_place(text), LinePlace):
            block = find_block(place, self._read)
            return KeptPlace(_shorten(text), self._quote(place), "", _shorten(block.text), self._quote(block))
        source = next((x for module, x in suspects if x and module and place.contains(module)), None)
        quoted = self.describe(source) if source else KeptPlace("")
        return KeptPlace(text, [f"{quoted.place}: {line.strip()}" for line in quoted.lines])

    def _quote(self, place: LinePlace) -> list[str]:
        lines = self._read(place.file)[place.lines.start - 1 : place.lines.stop - 1]
        return [self.jobs.suite.secrets.hidden(x.rstrip()) for x in lines]

    def _read(self, file: str) -> list[str]:
        path = os.path.join(self.jobs.suite.working_folder(self.case), file)
        linecache.checkcache(path)
        return linecache.getlines(path)


def describe_figure(measure: Measure, figure: float) -> str:
    if math.isinf(figure):
        return "the program stops with an error"
    if measure == "non-finite":
        return "a step has an inf or NaN" if figure else "the loss and the gradients are finite"
    if measure == "error" and not figure:
        return "ordinary rounding explains every local error"
    return f"{_FIGURES[measure]} is {percent(figure) if measure == 'error' else f'{figure:.2g}'}"


def plan_search(findings: list[Finding], evidence: Evidence) -> tuple[SearchPlan, list[Suspect]] | None:
    """Choose the findings' own measure, and the places that they blame. Return None if one step cannot show them."""
    lead = findings[0]
    if lead.cause != "precision-loss":
        return SearchPlan("non-finite", 0, int(lead.step or 1)), [(x.where, x.source) for x in findings]
    return _plan_for_errors(findings, evidence) or _plan_for_gap(lead, evidence)


def _plan_for_errors(findings: list[Finding], evidence: Evidence) -> tuple[SearchPlan, list[Suspect]] | None:
    blamed = {x.source for x in findings if x.expected is None}  # the finding of a gap gives the expected loss
    # A loss may be a small difference of large terms, so its own error says little.
    telling = [x for x in evidence.probed(Deviation) if x.sink not in ("loss", "read") and math.isfinite(x.error)]
    in_passes = [x for x in telling if x.rounded.phase not in ("optimizer", "evaluation") and not x.is_explained]
    deviations = sorted(in_passes, key=lambda x: (x.rounded.source not in blamed, -x.error))
    if not (own := [x for x in deviations if x.rounded.source in blamed]):
        return None
    limit, sinks = min(_HARMLESS_ERROR, own[0].error / 2), sorted({str(x.sink) for x in own})
    places = [x.rounded for x in own] + [x.magnified for x in own if x.magnified] + [x.rounded for x in deviations]
    # The error arises between matmuls, so a line keeps much less in fp32 than its module would.
    suspects: list[Suspect] = [*((None, x.source) for x in places), *((x.module, x.caller) for x in places)]
    return SearchPlan("error", limit, max(own[0].step, 1), sinks=sinks), list(dict.fromkeys(suspects))


def _plan_for_gap(lead: Finding, evidence: Evidence) -> tuple[SearchPlan, list[Suspect]] | None:
    # A finding with no step is of a final loss that is too high, which a smaller gap may explain.
    is_costly = lead.step is None or any(not isinstance(x, NotChecked) for x in check_loss_gap(evidence))
    if not is_costly or (gap := next(iter(loss_gaps(evidence)), None)) is None:
        return None
    # A program that ends with its check needs steps left for the trials.
    step = gap.steps[0] if evidence.trace.stop == "done" else len(evidence.trace.steps) // 2 + 1
    if gap.has_floor:
        plan = SearchPlan("floor", min(harmless_floor(gap, evidence), gap.floor.mean / _FALL_OF_GAP), step)
    else:
        plan = SearchPlan("gap", min(evidence.max_loss_gap * gap.loss_size, abs(gap.gap.mean) / 2), step)
    costs = sorted(gap.costs, key=lambda x: -abs(x.floor if gap.has_floor else x.gap))
    return replace(plan, optimizer=gap.optimizer), [(x.place.module, x.place.source) for x in costs]


def _find_module(where: str | None, evidence: Evidence) -> str | None:
    """A finding may name a weight or a buffer, but an edit needs its module."""
    is_tensor = where in evidence.trace.tensors or where in evidence.trace.buffers
    return (where.rpartition(".")[0] or where) if where and is_tensor else where


def _shorten(place: str) -> str:
    """Drop a library's installation folder, so that the place holds on another machine too."""
    return place.rpartition("-packages/")[2]
