"""Checks the loss scale: that fp16 gradients do not underflow at it, and that a dynamic scale follows its rule.

The headroom probe repeats one backward pass at other loss scales, to find the range of scales that is safe. Overflows
and skipped steps are judged in nonfinite.py.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent, scale_text
from convcheck.core.formats import FORMATS
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import FORCED_AMP, Headroom, Step
from convcheck.trace.reader import Trace
from convcheck.trace.run_plan import UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING

_LATE_UNDERFLOW_LIMIT = 0.05
"""Gradients shrink as training goes on, so after the first probed step it takes this much underflow to fail a case."""
_CONVERGED_SHARE = 0.1
"""Once the loss is below this share of its first value, gradients are tiny, and their underflow does no harm."""
_SCALE_MARGIN = 4
"""If no lowest safe scale is known, advise the highest divided by this, since other batches have larger gradients."""
_SCALE_TOLERANCE = 1e-5
"""The scale is an fp32 number, and its growth and backoff factors need not be powers of two."""
_FP32_RANGE = 1e-37, 3e38
"""Outside this range a scaler cannot follow its rule."""


def check_underflow(evidence: Evidence) -> Verdicts:
    """Find the first probed step at which a gradient loses more to underflow than rounding explains."""
    probes = sorted((x for x in evidence.probed(Headroom) if not x.overflows), key=lambda probe: probe.step)
    if FORMATS[evidence.precision].needs_scale:
        yield from _explain_missing_probe(evidence, probes)
    for probe in probes:
        if names := _find_underflowing(probe):
            lost, rounding = probe.tensors[names[0]]
            scale = evidence.scale_at(probe.step)
            at_scale = f"at loss scale {scale_text(scale)}" if scale else "(convcheck observed no loss scaling)"
            effect = "loses {} of its gradient to" if lost <= 1 else "has an error of {} in its gradient from"
            seen = (
                f"{names[0]} {effect.format(percent(lost))} underflow {at_scale}; rounding explains "
                f"{percent(rounding)}.{more(len(names) - 1, 'tensor')}"
            )
            remedy = advise_loss_scale(evidence, probe)
            finding = found("gradient-underflow", probe.step, names[0], seen, remedy, expected=percent(rounding))
            is_first = probe.step == probes[0].step
            is_harmful = lost > _LATE_UNDERFLOW_LIMIT and not _has_converged(evidence, probe.step)
            yield finding if is_first or is_harmful else Suspect(finding)
            return


def _explain_missing_probe(evidence: Evidence, probes: list[Headroom]) -> Verdicts:
    declared = FORMATS[evidence.precision]
    if broken := evidence.unprobed("headroom", check="gradient-underflow"):
        yield from broken
    elif reason := evidence.trace.notes.get("kernels_unseen"):
        yield NotChecked("gradient-underflow", str(reason), due=True)
    elif not probes and evidence.probed(Headroom):
        yield NotChecked("gradient-underflow", "the gradients were inf or NaN in every step that was probed", due=True)
    elif not probes:
        yield NotChecked("gradient-underflow", f"no parameter's gradient passed through a matmul in {declared.name}")


def _find_underflowing(probe: Headroom) -> list[str]:
    """Return the tensors whose gradient underflows, the worst first."""
    losses = {
        name: lost
        for name, (lost, rounding) in probe.tensors.items()
        if lost > max(UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING * rounding)
    }
    return sorted(losses, key=lambda name: -losses[name])


def _has_converged(evidence: Evidence, step: int) -> bool:
    losses = [abs(x.loss) for x in evidence.trace.steps[:step] if x.loss is not None]
    return not losses or losses[-1] < _CONVERGED_SHARE * losses[0]


def safe_scales(evidence: Evidence, probe: Headroom) -> tuple[float | None, float] | None:
    """Return the lowest loss scale that is known to be safe, if one is, and the highest."""
    if probe.highest is None:
        return None
    in_use = evidence.scale_at(probe.step) or 1.0
    highest = in_use * 2.0**probe.highest
    if probe.lowest is not None:
        return in_use * 2.0**probe.lowest, highest
    return (in_use if in_use <= highest else None), highest


def choose_scale(lowest: float | None, highest: float) -> float:
    """Return a power of two well inside the safe range."""
    middle = math.sqrt(lowest * highest) if lowest else highest / _SCALE_MARGIN
    return math.ldexp(1, round(math.log2(middle)))


def advise_loss_scale(evidence: Evidence, probe: Headroom | None = None, is_dynamic: bool = False) -> str:
    """Return a remedy that gives the safe scales, from this probe or else from the first one that overflowed."""
    probe = probe or next((x for x in evidence.probed(Headroom) if x.overflows), None)
    if probe is None or (scales := safe_scales(evidence, probe)) is None:
        return "Use a lower loss scale, or dynamic loss scaling (torch.amp.GradScaler)."
    lowest, highest = scales
    advised = scale_text(choose_scale(lowest, highest))
    span = f"from {scale_text(lowest)} to" if lowest else "up to"
    safe = f"Loss scales {span} {scale_text(highest)} are safe here."
    if is_dynamic:
        return f"{safe} Start the scaler from {advised} (GradScaler's `init_scale`)."
    return f"{safe} Use a loss scale of {advised}, or dynamic loss scaling (torch.amp.GradScaler)."


def check_scale_rule(evidence: Evidence) -> Verdicts:
    """Find the first step at which a dynamic loss scale does not follow its scaler's settings."""
    trace = evidence.trace
    if FORCED_AMP in trace.notes:  # the scaler is convcheck's own
        return
    if all(step.scale is None for step in trace.steps):
        if FORMATS[evidence.precision].needs_scale:
            reason = "no GradScaler was observed; a hand-written scaler can report its scale with convcheck.log_scale"
            yield NotChecked("scale-rule", reason)
        return
    if not _has_one_scaler(trace):
        yield NotChecked("scale-rule", "the program's optimizers do not share one scaler that is updated once a step")
        return
    overflowed = {record.step for record in trace.records if record.skipped}
    steps = [replace(step, skipped=step.step in overflowed) for step in trace.steps]
    if trace.has_manual_updates:  # a GradScaler sees overflows only through an optimizer, so its rule does not apply
        steps = [replace(step, scaler=None) for step in steps]
    for before, after in itertools.pairwise(steps):
        if finding := _find_broken_rule(before, after):
            yield finding
            return


def _has_one_scaler(trace: Trace) -> bool:
    # A further optimizer with a loss of its own and no GradScaler may have a hand-written scaler of its own.
    if any(x.optimizer and x.backwards and not x.scaler for x in trace.records):
        return False
    of_first_optimizer = {x.step: (x.scale, x.scaler) for x in trace.steps}
    scaled = (x for x in trace.records if x.scaler and x.step in of_first_optimizer)
    return all((x.scale, x.scaler) == of_first_optimizer[x.step] for x in scaled)


def _find_broken_rule(before: Step, after: Step) -> Finding | None:
    if not before.scale or not after.scale:
        return None
    kind = "a skipped step" if before.skipped else "a step with no overflow"
    change = f"After {kind}, the loss scale goes from {scale_text(before.scale)} to {scale_text(after.scale)}"
    if not (rule := before.scaler) or not after.scaler:
        # A hand-written scaler's rule is unknown, but any rule backs off only on a skip, and never grows on one.
        is_wrong = after.scale > before.scale if before.skipped else after.scale < before.scale
        return _scale_rule_finding(after, f"{change}.") if is_wrong else None

    grows = not before.skipped and rule.clean_steps + 1 == rule.interval
    due = before.scale * (rule.backoff if before.skipped else rule.growth if grows else 1)
    if not math.isclose(after.scale, due, rel_tol=_SCALE_TOLERANCE) and _FP32_RANGE[0] < due < _FP32_RANGE[1]:
        if after.scale == before.scale and after.scaler.clean_steps == rule.clean_steps:
            return None  # the program holds the scale at a value of its own, by update(new_scale=...)
        seen = f"{change}; by the scaler's own settings it should be {scale_text(due)}."
        return _scale_rule_finding(after, seen, scale_text(due))

    count = 0 if before.skipped or grows else rule.clean_steps + 1
    if after.scaler.clean_steps not in (count, rule.clean_steps):
        seen = f"The scaler has counted {after.scaler.clean_steps} steps in a row with no overflow, not {count}."
        return _scale_rule_finding(after, seen, str(count))
    return None


def _scale_rule_finding(step: Step, seen: str, expected: str | None = None) -> Finding:
    remedy = "Create one scaler for the whole run, and call its update() exactly once in each step."
    finding = found("scale-rule", step.step, None, seen, remedy, expected=expected)
    return finding.at_call("update() was last called", step.calls.get("update"))
