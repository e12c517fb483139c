"""No gradient loses more to fp16 underflow than rounding explains."""

from __future__ import annotations

import math

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Suspect, Verdicts, more, percent, scale_text
from convcheck.trace.events import Headroom, Unprobed
from convcheck.trace.watch import UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING

_LATE_LIMIT = 0.05


def hit(probe: Headroom) -> list[str]:
    """The tensors that underflow, the worst first."""
    over = {
        name: lost
        for name, (lost, rounding) in probe.tensors.items()
        if lost > max(UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING * rounding)
    }
    return sorted(over, key=lambda name: -over[name])


def safe_scales(evidence: Evidence, probe: Headroom) -> tuple[float | None, float] | None:
    """The lowest scale that is known to be safe, if one is, and the highest."""
    if probe.highest is None:
        return None
    in_use = evidence.scale_at(probe.step) or 1.0
    lowest = probe.lowest if probe.lowest is not None else 0 if probe.highest >= 0 else None
    return None if lowest is None else in_use * 2.0**lowest, in_use * 2.0**probe.highest


def safe_range(evidence: Evidence, probe: Headroom | None = None) -> str:
    probe = probe or next((x for x in evidence.probed(Headroom) if x.overflows), None)
    if probe is None or (scales := safe_scales(evidence, probe)) is None:
        return "Use a lower loss scale, or dynamic scaling."
    lowest, highest = scales
    advice = 2.0 ** round(math.log2(math.sqrt(lowest * highest) if lowest else highest / 4))
    span = f"from {scale_text(lowest)} to" if lowest else "up to"
    return f"Scales {span} {scale_text(highest)} are safe here. Use a loss scale of {scale_text(advice)}, or dynamic."


def check(evidence: Evidence) -> Verdicts:
    probes = sorted(evidence.probed(Headroom), key=lambda probe: probe.step)
    measured = [probe for probe in probes if not probe.overflows]
    broken = [x.reason for x in evidence.probed(Unprobed) if x.probe == "headroom" and not x.rerun]
    if evidence.precision == "fp16" and (reason := next(iter(broken), evidence.trace.notes.get("kernels_unseen"))):
        yield NotChecked("gradient-underflow", str(reason), due=True)
    elif evidence.precision == "fp16" and not measured:
        had_fp16 = any(record.compute.get("float16") for record in evidence.trace.records)
        reason = "no probed step had finite fp16 gradients" if had_fp16 else "no matmul ran in fp16"
        yield NotChecked("gradient-underflow", reason, due=had_fp16)
    for probe in measured:
        if names := hit(probe):
            lost, rounding = probe.tensors[names[0]]
            scale = evidence.scale_at(probe.step)
            at = f"at loss scale {scale_text(scale)}" if scale else "with no loss scaling seen"
            finding = Finding(
                "gradient-underflow",
                probe.step,
                names[0],
                f"{names[0]} loses {percent(lost)} of its gradient {at}; rounding explains {percent(rounding)}."
                f"{more(len(names) - 1, 'tensor', 'hit')}\n{safe_range(evidence, probe)}",
            )
            certain = probe is measured[0] or (lost > _LATE_LIMIT and not _converged(evidence, probe.step))
            yield finding if certain else Suspect(finding)
            return


def _converged(evidence: Evidence, step: int) -> bool:
    """Then gradients are tiny, and what they lose does no harm."""
    losses = [abs(x.loss) for x in evidence.trace.steps[:step] if x.loss is not None]
    return not losses or losses[-1] < losses[0] / 10
