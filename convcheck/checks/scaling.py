"""A dynamic loss scale follows its rule, and few steps are skipped."""

from __future__ import annotations

import itertools
import math

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Verdicts, scale_text
from convcheck.checks.finite import origin_of
from convcheck.checks.underflow import safe_range
from convcheck.trace.events import Headroom, Step
from convcheck.trace.reader import Trace

_COLLAPSE = 8
"""Skips in a row, once training was under way. No healthy batch needs a scale that much lower than the last one."""


def hopeless_skips(trace: Trace) -> list[Step]:
    """The skipped steps, if they are too many for the run to count as training."""
    steps = trace.steps
    settling = len(list(itertools.takewhile(lambda step: step.skipped, steps)))
    later = steps[settling:]
    streaks = [list(streak) for skipped, streak in itertools.groupby(later, lambda step: step.skipped) if skipped]
    skipped = [step for step in later if step.skipped]
    if len(later) < len(steps) / 4:
        return steps[:settling] + skipped
    if streak := next((streak for streak in streaks if len(streak) >= _COLLAPSE), None):
        return steps[:settling] + skipped if settling >= _COLLAPSE else streak
    # Each time the scale grows, it may overflow once.
    growths = sum((after.scale or 0) > (before.scale or 0) for before, after in itertools.pairwise(later))
    return skipped if len(skipped) > growths + max(4, len(steps) / 5) else []


def check(evidence: Evidence) -> Verdicts:
    if skipped := hopeless_skips(evidence.trace):
        yield _too_many(skipped, evidence)
    yield from _rule(evidence)


def _too_many(skipped: list[Step], evidence: Evidence) -> Finding:
    first, last, steps = skipped[0], skipped[-1], evidence.trace.steps
    count = f"{sum(step.skipped for step in steps)} of {len(steps)} steps are skipped"
    probes = [x for x in evidence.probed(Headroom) if first.step <= x.step <= last.step and x.overflows]
    curable = bool(probes) and all(probe.highest is not None for probe in probes)
    if first.scale and last.scale and last.scale < first.scale and not curable:
        origin, account = origin_of(evidence)
        fell = f"the scale falls from {scale_text(first.scale)} to {scale_text(last.scale)} without curing it"
        remedy = "This is no overflow of scaled gradients. Find the value that is not finite, and compute it in fp32."
        where = origin.module if origin else None
        cause = "non-finite" if origin and origin.phase == "forward" else "scale-collapse"
        return Finding(cause, first.step, where, f"{count}, and {fell}.{account}\n{remedy}")
    if first.scale and first.scale == last.scale and curable:
        message = f"{count}: gradients overflow at loss scale {scale_text(first.scale)}, which never falls."
        return Finding("scale-overflow", first.step, None, f"{message}\n{safe_range(evidence)}")
    remedy = (
        safe_range(evidence).replace(", or dynamic", " to start from") if curable else "Find out why they overflow."
    )
    return Finding("skipped-steps", first.step, None, f"{count}, which leaves too little training.\n{remedy}")


def _rule(evidence: Evidence) -> Verdicts:
    trace = evidence.trace
    if all(step.scale is None for step in trace.steps):
        if evidence.precision == "fp16":
            yield NotChecked("scale-rule", "no loss scale was seen; a hand-written scaler can call convcheck.log_scale")
        return
    first = {step.step: step for step in trace.steps}
    # A further optimizer with a loss of its own and a hand-written scale may have a scaler of its own.
    unknown = any(x.optimizer and x.backwards and not x.scaler for x in trace.records)
    if unknown or any(
        x.scaler and x.step in first and (x.scale, x.scaler) != (first[x.step].scale, first[x.step].scaler)
        for x in trace.records
    ):
        yield NotChecked("scale-rule", "its optimizers do not share one scaler that is updated once a step")
        return
    overflowed = {record.step for record in trace.records if record.skipped}
    steps = [step.model_copy(update={"skipped": step.step in overflowed}) for step in trace.steps]
    dynamic = len({step.scale for step in steps}) > 1
    for before, after in itertools.pairwise(steps):
        if before.scale and after.scale and (broken := _broken(before, after, dynamic)):
            yield Finding(
                "scale-rule", after.step, None, f"{broken}\nCall update() once a step, on one lasting scaler."
            )
            return


def _broken(before: Step, after: Step, dynamic: bool) -> str | None:
    assert before.scale and after.scale
    what = "a skipped step" if before.skipped else "a clean step"
    went = f"After {what} the scale goes from {scale_text(before.scale)} to {scale_text(after.scale)}"
    if not (rule := before.scaler) or not after.scaler:
        # All that is known of a hand-written rule: it backs off only on a skip, and never grows on one.
        wrong = after.scale > before.scale if before.skipped else after.scale < before.scale
        return f"{went}." if dynamic and wrong else None
    grows = not before.skipped and rule.clean_steps + 1 == rule.interval
    due = before.scale * (rule.backoff if before.skipped else rule.growth if grows else 1)
    if not math.isclose(after.scale, due, rel_tol=1e-5) and 1e-37 < due < 3e38:
        # A program may hold the scale at a value of its own, by update(new_scale=...).
        held = after.scale == before.scale and after.scaler.clean_steps == rule.clean_steps
        return None if held else f"{went}; by the scaler's own rule it should be {scale_text(due)}."
    count = 0 if before.skipped or grows else rule.clean_steps + 1
    if after.scaler.clean_steps not in (count, rule.clean_steps):
        return f"The scaler counts {after.scaler.clean_steps} clean steps in a row, where there were {count}."
    return None
