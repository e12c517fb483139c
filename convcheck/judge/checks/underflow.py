"""No gradient loses more to fp16 underflow than rounding explains."""

from __future__ import annotations

from convcheck.core.findings import NotChecked, Suspect, Verdicts, found, more, percent, scale_text
from convcheck.core.formats import FORMATS
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.headroom import safe_range
from convcheck.trace.events import Headroom
from convcheck.trace.watch import UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING

_LATE_LIMIT = 0.05
"""After the first probed step gradients have shrunk, and it takes this much to fail a case."""
_CONVERGED = 0.1
"""Of the first loss. Below it gradients are tiny, and what they lose does no harm."""


def check(evidence: Evidence) -> Verdicts:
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
            remedy = safe_range(evidence, probe)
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
