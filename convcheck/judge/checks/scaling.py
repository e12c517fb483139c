"""A dynamic loss scale follows its rule, and few steps are skipped."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Verdicts, found, scale_text
from convcheck.core.formats import FORMATS
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.headroom import safe_range
from convcheck.judge.facts.non_finite import origin_of
from convcheck.judge.facts.skips import hopeless_skips
from convcheck.trace.events import FORCED_AMP, Headroom, Step

_SAME_SCALE = 1e-5
"""The scale is an fp32 number, and its factors need not be powers of two."""
_FP32_RANGE = 1e-37, 3e38
"""Beyond this range a scaler cannot follow its rule."""


def check(evidence: Evidence) -> Verdicts:
    if skipped := hopeless_skips(evidence.trace):
        yield _too_many(skipped, evidence)
    if FORCED_AMP not in evidence.trace.notes:  # that rule is convcheck's own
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
        where, source = (origin.module, origin.source) if origin else (None, None)
        cause = "non-finite" if origin and origin.phase == "forward" else "scale-collapse"
        return found(cause, first.step, where, f"{count}, and {fell}.{account}", remedy, source=source)
    if first.scale and first.scale == last.scale and curable:
        seen = f"{count}: gradients overflow at loss scale {scale_text(first.scale)}, which never falls."
        return found("scale-overflow", first.step, None, seen, safe_range(evidence))
    remedy = safe_range(evidence, or_dynamic=False) if curable else "Find out why they overflow."
    return found("skipped-steps", first.step, None, f"{count}, which leaves too little training.", remedy)


def _rule(evidence: Evidence) -> Verdicts:
    trace = evidence.trace
    if all(step.scale is None for step in trace.steps):
        if FORMATS[evidence.precision].needs_scale:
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
    steps = [replace(step, skipped=step.step in overflowed) for step in trace.steps]
    dynamic = len({step.scale for step in steps}) > 1
    for before, after in itertools.pairwise(steps):
        if before.scale and after.scale and (finding := _broken(before, after, dynamic)):
            yield finding
            return


def _broken(before: Step, after: Step, dynamic: bool) -> Finding | None:
    def broken(seen: str, expected: str | None = None) -> Finding:
        remedy = "Call update() once a step, on one lasting scaler."
        finding = found("scale-rule", after.step, None, seen, remedy, expected=expected)
        return finding.at_call("update() was last called", after.calls.get("update"))

    assert before.scale and after.scale
    what = "a skipped step" if before.skipped else "a clean step"
    went = f"After {what} the scale goes from {scale_text(before.scale)} to {scale_text(after.scale)}"
    if not (rule := before.scaler) or not after.scaler:
        # All that is known of a hand-written rule: it backs off only on a skip, and never grows on one.
        wrong = after.scale > before.scale if before.skipped else after.scale < before.scale
        return broken(f"{went}.") if dynamic and wrong else None
    grows = not before.skipped and rule.clean_steps + 1 == rule.interval
    due = before.scale * (rule.backoff if before.skipped else rule.growth if grows else 1)
    if not math.isclose(after.scale, due, rel_tol=_SAME_SCALE) and _FP32_RANGE[0] < due < _FP32_RANGE[1]:
        # A program may hold the scale at a value of its own, by update(new_scale=...).
        held = after.scale == before.scale and after.scaler.clean_steps == rule.clean_steps
        shown = scale_text(due)
        return None if held else broken(f"{went}; by the scaler's own rule it should be {shown}.", shown)
    count = 0 if before.skipped or grows else rule.clean_steps + 1
    if after.scaler.clean_steps not in (count, rule.clean_steps):
        seen = f"The scaler counts {after.scaler.clean_steps} clean steps in a row, where there were {count}."
        return broken(seen, str(count))
    return None
