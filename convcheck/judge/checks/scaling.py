"""Checks the loss scale: that gradients do not underflow at it, and that a dynamic scale follows its rule."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent, scale_text
from convcheck.core.formats import FORMATS
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import FORCED_AMP, Headroom, Step
from convcheck.trace.watch import UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING

_LATE_LIMIT = 0.05
"""After the first probed step gradients have shrunk, and it takes this much to fail a case."""
_CONVERGED = 0.1
"""Of the first loss. Below it gradients are tiny, and what they lose does no harm."""


_ROOM = 4
"""With no floor known, advise this far below the highest safe scale: other batches have larger gradients."""


_SAME_SCALE = 1e-5
"""The scale is an fp32 number, and its factors need not be powers of two."""
_FP32_RANGE = 1e-37, 3e38
"""Beyond this range a scaler cannot follow its rule."""


def check_underflow(evidence: Evidence) -> Verdicts:
    measured = sorted((x for x in evidence.probed(Headroom) if not x.overflows), key=lambda probe: probe.step)
    if FORMATS[evidence.precision].needs_scale:
        yield from _unchecked(evidence, measured)
    for probe in measured:
        if names := _hit(probe):
            lost, rounding = probe.tensors[names[0]]
            scale = evidence.scale_at(probe.step)
            at = f"at loss scale {scale_text(scale)}" if scale else "with no loss scaling seen"
            seen = f"{names[0]} loses {percent(lost)} of its gradient {at}; rounding explains {percent(rounding)}."
            seen += more(len(names) - 1, "tensor", "hit")
            remedy = advise_loss_scale(evidence, probe)
            finding = found("gradient-underflow", probe.step, names[0], seen, remedy, expected=percent(rounding))
            certain = probe.step == measured[0].step or (lost > _LATE_LIMIT and not _converged(evidence, probe.step))
            yield finding if certain else Suspect(finding)
            return


def _unchecked(evidence: Evidence, measured: list[Headroom]) -> Verdicts:
    if broken := evidence.unprobed("headroom", check="gradient-underflow"):
        yield from broken
    elif reason := evidence.trace.notes.get("kernels_unseen"):
        yield NotChecked("gradient-underflow", str(reason), due=True)
    elif not measured:
        declared = FORMATS[evidence.precision]
        if any(record.compute.get(declared.dtype) for record in evidence.trace.records):
            yield NotChecked("gradient-underflow", f"no probed step had finite {declared.name} gradients", due=True)
        else:
            yield NotChecked("gradient-underflow", f"no matmul ran in {declared.name}")


def _hit(probe: Headroom) -> list[str]:
    """Returns the tensors that underflow, the worst first."""
    over = {
        name: lost
        for name, (lost, rounding) in probe.tensors.items()
        if lost > max(UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING * rounding)
    }
    return sorted(over, key=lambda name: -over[name])


def _converged(evidence: Evidence, step: int) -> bool:
    losses = [abs(x.loss) for x in evidence.trace.steps[:step] if x.loss is not None]
    return not losses or losses[-1] < _CONVERGED * losses[0]


def safe_scales(evidence: Evidence, probe: Headroom) -> tuple[float | None, float] | None:
    """The lowest scale that is known to be safe, if one is, and the highest."""
    if probe.highest is None:
        return None
    in_use = evidence.scale_at(probe.step) or 1.0
    lowest = probe.lowest if probe.lowest is not None else 0 if probe.highest >= 0 else None
    return None if lowest is None else in_use * 2.0**lowest, in_use * 2.0**probe.highest


def advise_loss_scale(evidence: Evidence, probe: Headroom | None = None, or_dynamic: bool = True) -> str:
    """Advises a loss scale, from this probe or else from the first one that overflowed."""
    probe = probe or next((x for x in evidence.probed(Headroom) if x.overflows), None)
    if probe is None or (scales := safe_scales(evidence, probe)) is None:
        return "Use a lower loss scale, or dynamic scaling."
    lowest, highest = scales
    advice = 2.0 ** round(math.log2(math.sqrt(lowest * highest) if lowest else highest / _ROOM))
    span = f"from {scale_text(lowest)} to" if lowest else "up to"
    use = f"Use a loss scale of {scale_text(advice)}{', or dynamic' if or_dynamic else ' to start from'}."
    return f"Scales {span} {scale_text(highest)} are safe here. {use}"


def check_scale_rule(evidence: Evidence) -> Verdicts:
    if FORCED_AMP in evidence.trace.notes:  # that scaler is convcheck's own
        return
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
