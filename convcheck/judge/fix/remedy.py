"""Judges a case, applies remedies for its findings, and judges it again. `fix_case` is the entry point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from convcheck.core.findings import Finding, scale_text, some
from convcheck.core.formats import FORMATS, HALF_DTYPES
from convcheck.core.results import CaseResult, Fix
from convcheck.judge.checks.precision import MIN_SHARE, describe_work, work_shares
from convcheck.judge.checks.scaling import choose_scale, safe_scales
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.fix.search import Search
from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.suite.model import file_name
from convcheck.suite.schema import Case
from convcheck.trace.events import UNDONE_CASTS, Headroom, KeptPlaces, Step
from convcheck.trace.reader import read_run
from convcheck.trace.run_plan import Settings
from convcheck.trace.shadow_events import LostChange
from convcheck.trace.usage import Usage

Judge = Callable[[Jobs, Case], CaseResult]

_OF_PLACES = ("precision-loss", "non-finite", "scale-collapse")
_OF_LOSS_SCALE = ("gradient-underflow", "scale-overflow", "skipped-steps")
_OF_ROUNDING = ("precision-loss", "lost-updates")
_OF_PRECISION = (*_OF_PLACES, *_OF_LOSS_SCALE, *_OF_ROUNDING)
_MOST_ROUNDS = 3
"""One finding can hide another, so a remedy is extended for what its check still finds."""
_FEW_PLACES = 3
"""Once a case passes, a warning that is left is not worth more places than this in all."""
_TIMED_STEPS = 8
_DEFAULT_SCALE = 2.0**16
_SCALER_CALLS = "`scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()`"


def list_targets(result: CaseResult) -> list[Finding]:
    """Return the findings to remove first: those with the first failure's cause, or else warnings of lost precision."""
    if result.outcome == "passed":
        return [x for x in result.warnings if x.cause == "precision-loss" and not x.accepted]
    rounding = [x for x in result.failures if x.cause == "precision-loss"]
    if result.cause == "data" and rounding:  # a line that rounds the model's inputs makes them differ
        return rounding
    return [x for x in result.failures if x.cause == result.cause]


def is_fixable(result: CaseResult) -> bool:
    """Whether the check traced its first finding to low precision."""
    lead = next(iter(list_targets(result)), None)
    is_low_precision = result.precision not in ("fp32", "tf32")
    if lead is None or lead.in_fp32_too:
        return False
    return is_low_precision and (lead.cause in _OF_PRECISION or lead.depends_on_dtype)


@dataclass(frozen=True)
class _Attempt:
    """A case with the remedies so far, and its verdict."""

    jobs: Jobs
    case: Case
    result: CaseResult
    fix: Fix
    remedy: str = ""
    """The remedies in a few words."""

    @cached_property
    def evidence(self) -> Evidence:
        ranks = read_run(Path(str(self.result.folder)))
        reruns = [Rerun(Purpose.PROBES, read_run(Path(x))) for x in self.result.probe_folders]
        return Investigation(self.jobs, None, self.case, ranks).evidence.with_reruns(reruns)

    @property
    def later_steps(self) -> list[Step]:
        """The first step's work includes any matmul with which the program made its data."""
        return [x for x in self.evidence.trace.records if x.step > 1]

    @property
    def has_gain(self) -> bool:
        """Whether enough of the arithmetic is left in low precision to be worth it, if trials chose the places."""
        shares = work_shares(self.later_steps)
        return not any(x.figures for x in self.fix.places) or shares.get("fp32", 0) <= 1 - MIN_SHARE

    def time_step(self) -> float | None:
        """Launch the case again without probes, because those slow a faulty run much more than a healthy one."""
        steps = min(_TIMED_STEPS, self.jobs.suite.steps)
        return Usage.load(self.jobs.rerun("timing", self.case, replace(UNPROBED, steps=steps)).folder).step_seconds


def fix_case(jobs: Jobs, case: Case, judge: Judge, times_steps: bool = True) -> CaseResult:
    """Return the result of the proof if a remedy is proven, and otherwise the case's own. `fix` is set in both."""
    case = case.model_copy(update={"expect": None})
    result = judge(jobs, case)
    if result.outcome not in ("passed", "failed"):
        return result
    if not (targets := list_targets(result)):
        return replace(result, fix=Fix("not needed"))
    if not is_fixable(result):
        return replace(result, fix=Fix("not precision" if result.failures else "not needed"))
    jobs.progress.found(jobs.suite.name, case.name, targets)
    jobs.progress.remark(f"Looking for a fix for {case.name}. The search and the proof start the program again.")
    case = case.model_copy(update={"same_as": None, "precision": result.precision})
    return _Fixer(_Attempt(jobs, case, result, Fix("not found", targets)), judge, times_steps).run()


class _Fixer:
    def __init__(self, original: _Attempt, judge: Judge, times_steps: bool) -> None:
        self._original, self._judge, self._times_steps = original, judge, times_steps
        self._attempts: list[_Attempt] = []
        self._searches: list[Search] = []

    def run(self) -> CaseResult:
        last = self._original
        for _ in range(_MOST_ROUNDS):
            if not is_fixable(last.result) or (further := self._apply_remedy(last)) is None:
                break
            last = further
        if fixed := [x for x in self._attempts if self._is_fixed(x) and x.has_gain]:
            small = [x for x in fixed if len(x.fix.places) <= _FEW_PLACES] or fixed[:1]
            return self._conclude(min(small, key=lambda x: len(list_targets(x.result))))
        return self._conclude(self._replace_fp16() or last)

    def _is_fixed(self, attempt: _Attempt) -> bool:
        """A case that failed must pass. One that passed with a warning must lose that warning too."""
        result = attempt.result
        return result.outcome == "passed" and bool(self._original.result.failures or not list_targets(result))

    def _apply_remedy(self, attempt: _Attempt) -> _Attempt | None:
        lead = list_targets(attempt.result)[0]
        if _is_in_optimizer_step(lead, attempt.evidence):
            # No edit of that line can widen the weights. With fp32 weights, the places so far may not be needed.
            return None if attempt.fix.settings else self._store_in_fp32(self._original)
        cause = lead.cause
        is_of_state = cause == "lost-updates" and _has_only_half_state(attempt.evidence)
        if cause in _OF_PLACES or lead.depends_on_dtype or is_of_state:
            return self._keep_places(attempt)
        if attempt.fix.settings:
            return None
        return self._change_loss_scale(attempt) if cause in _OF_LOSS_SCALE else self._store_in_fp32(attempt)

    def _keep_places(self, attempt: _Attempt) -> _Attempt | None:
        self._searches.append(search := Search(attempt.jobs, attempt.case, sum(len(x.trials) for x in self._searches)))
        found = search.find_places(list_targets(attempt.result), attempt.evidence)
        if not (new := [x for x in found if x.place not in attempt.case.keep_fp32]):
            return None
        case = attempt.case.model_copy(update={"keep_fp32": [*attempt.case.keep_fp32, *(x.place for x in new)]})
        fix = replace(attempt.fix, places=attempt.fix.places + new)
        remedy = f"{some([f'`{x.place}`' for x in fix.places])} in fp32"
        return self._prove(attempt.jobs, case, fix, remedy)

    def _change_loss_scale(self, attempt: _Attempt) -> _Attempt | None:
        jobs, case, evidence = attempt.jobs, attempt.case, attempt.evidence
        if not FORMATS[case.precision].needs_scale:
            return None
        ranges = (safe_scales(evidence, x) for x in evidence.probed(Headroom))
        scale = next((choose_scale(*x) for x in ranges if x), _DEFAULT_SCALE)
        if case.command:
            jobs = replace(jobs, settings=Settings(loss_scale=scale))
            device = attempt.result.environment.get("device", "cuda")
            edit = f'`scaler = torch.amp.GradScaler("{device}", init_scale={scale!r})`'
            if case.force_amp or not any(x.scaler for x in evidence.trace.records):
                edit += f" once, and in each step {_SCALER_CALLS}"
        else:
            case = case.model_copy(update={"loss_scale": "dynamic", "initial_scale": scale})
            edit = f"`loss_scale: dynamic` and `initial_scale: {scale:.12g}`"
        remedy = f"dynamic loss scaling from {scale_text(scale)}"
        return self._prove(jobs, case, replace(attempt.fix, settings=[f"Use {remedy}: {edit}."]), remedy)

    def _store_in_fp32(self, attempt: _Attempt) -> _Attempt:
        """Keep the weights in fp32, and leave the rounding to autocast."""
        jobs, case = attempt.jobs, attempt.case
        if case.command:
            jobs, case = replace(jobs, settings=Settings(no_casts=True)), case.model_copy(update={"force_amp": True})
            edit = f"remove the casts to {case.precision}, and run the model under `torch.autocast`"
            if FORMATS[case.precision].needs_scale:
                edit += f". Scale the loss with a `torch.amp.GradScaler`, by {_SCALER_CALLS}"
        else:
            order = [step for step in case.resolved_order if step != "half"]
            edit = "`level: O1`" + (", and no `half` in `order`" if order != case.resolved_order else "")
            case = case.model_copy(update={"level": "O1", "order": order})
        fix = replace(attempt.fix, settings=[f"Store the weights, and any copies of them, in fp32: {edit}."])
        return self._prove(jobs, case, fix, "fp32 weights")

    def _switch_to_bf16(self, attempt: _Attempt) -> _Attempt:
        jobs = replace(attempt.jobs, settings=Settings(bf16_autocast=bool(attempt.case.command)))
        case = attempt.case.model_copy(update={"precision": "bf16", "loss_scale": None})
        edit = "autocast with `dtype=torch.bfloat16`" if case.command else "`precision: bf16`"
        fix = replace(attempt.fix, settings=[f"Use bf16 in place of fp16: {edit}, and no loss scaling."])
        return self._prove(jobs, case, fix, "bf16")

    def _replace_fp16(self) -> _Attempt | None:
        """Try another way of training, for values that do not fit fp16. bf16 fits them, but has fewer digits."""
        original = self._original
        if original.case.precision != "fp16" or original.fix.findings[0].cause in _OF_ROUNDING:
            return None
        has_fp16_weights = any(x.dtype == "float16" for _, x in original.evidence.trace.tensors.values())
        attempt = self._store_in_fp32(original) if has_fp16_weights else self._switch_to_bf16(original)
        return attempt if attempt.result.outcome == "passed" and not list_targets(attempt.result) else None

    def _prove(self, jobs: Jobs, case: Case, fix: Fix, remedy: str) -> _Attempt:
        jobs.progress.remark(jobs.suite.secrets.hidden_in_prose(f"Checking {case.name} in full, with {remedy}."))
        name = f"fix{len(self._attempts) + 1}-{file_name(case.name)}"
        jobs = replace(jobs, folder=self._original.jobs.beside(name).folder)
        self._attempts.append(_Attempt(jobs, case, self._judge(jobs, case), fix, remedy))
        if left := list_targets(self._attempts[-1].result):
            words = f"With {remedy}, {case.name} still has {left[0].cause}. {left[0].seen}"
            jobs.progress.remark(jobs.suite.secrets.hidden_in_prose(words))
        return self._attempts[-1]

    def _conclude(self, last: _Attempt) -> CaseResult:
        before, after = self._original.result, last.result
        fix = replace(
            last.fix,
            is_transformers=any(x.is_transformers for x in self._searches),
            trials=sum(len(x.trials) for x in self._searches),
            rejected=[_explain_rejection(x) for x in self._attempts if x is not last],
        )
        if not self._is_fixed(last):
            return replace(before, fix=replace(fix, obstacle=self._explain_failure(last)))
        times = [x.time_step() for x in (self._original, last)] if self._times_steps and last.has_gain else []
        step_seconds = [x for x in times if x] if all(times) else []
        casts = dict.fromkeys(cast for x in last.evidence.trace.probed(KeptPlaces) for cast in x.mixed_calls)
        fix = replace(
            fix, ran_as=[describe_work(x.later_steps) for x in (self._original, last)], step_seconds=step_seconds
        )
        fix = replace(fix, mixed_calls=list(map(last.jobs.suite.secrets.hidden_in_prose, casts)))
        if not last.has_gain and (calls := [f"`{x}`" for search in self._searches for x in search.model_calls]):
            obstacle = (
                f"The check passes with that, but {some(calls)} also calls the model, so nearly all of it is then in "
                "fp32. Put each call of the model on a line of its own, and run `convcheck fix` again."
            )
            return replace(before, fix=replace(fix, obstacle=obstacle))
        if not last.has_gain:
            return replace(before, fix=replace(fix, outcome="no gain"))
        undone = dict.fromkeys(line for x in last.evidence.measured(UNDONE_CASTS) for line in x.values)
        fix = replace(fix, outcome="proven", casts=list(map(Search(last.jobs, last.case).describe, undone)))
        # The proof of a setting may force autocast on a program that already trains in half precision.
        return replace(after, fix=fix, force_amp=before.force_amp)

    def _explain_failure(self, last: _Attempt) -> str:
        if last is self._original:
            return "convcheck has no place or setting that it can change from outside for this finding."
        if last.result.reason:
            return f"The check of these changes could not be judged. {last.result.reason.splitlines()[0]}"
        left = list_targets(last.result)[0]
        return f"With these changes, the check still finds {left.cause}. {left.seen or ''}".rstrip()


def _explain_rejection(attempt: _Attempt) -> str:
    if left := list_targets(attempt.result):
        reason = f"the check still finds {left[0].cause}"
    elif attempt.result.outcome != "passed":
        reason = "the check could not be judged"
    else:
        reason = f"the check passes too, and the arithmetic is {describe_work(attempt.later_steps)}"
    return attempt.jobs.suite.secrets.hidden_in_prose(f"With {attempt.remedy}, {reason}.")


def _is_in_optimizer_step(finding: Finding, evidence: Evidence) -> bool:
    """Whether the finding blames the program's call of `optimizer.step()`, which works on half-precision weights."""
    calls = (x.calls.get("step") for x in evidence.trace.records)
    has_half_weights = any(x.dtype in HALF_DTYPES for _, x in evidence.trace.tensors.values())
    return has_half_weights and finding.cause not in _OF_LOSS_SCALE and finding.source in {x.source for x in calls if x}


def _has_only_half_state(evidence: Evidence) -> bool:
    """Whether all changes that round away are to the optimizer's state, and none to weights or their copies."""
    return {x.role for x in evidence.probed(LostChange)} == {"state"}
