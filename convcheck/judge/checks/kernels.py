"""Checks each module against its own fp32 copy, and a compiled model against the eager one."""

from __future__ import annotations

import math
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, module_text, more, percent, some
from convcheck.core.formats import FORMATS, band_format
from convcheck.judge.checks.nonfinite import excessive_skips, failing_step
from convcheck.judge.checks.number_range import fp8_modules
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import Compared, Modules, Unprobed
from convcheck.trace.merge import merged
from convcheck.trace.shadow_events import Fp8
from convcheck.trace.signals import GRADIENT, LOSS

_ROUNDOFFS = 16
"""Healthy modules agree within one. The rest is room for long sums."""
_IN_FP32 = 5e-5
"""fp32 kernels differ among themselves by many fp32 roundoffs, yet by far less than TF32 does."""
_GROSS = 0.25
"""What it takes for a gradient alone to fail a case. Some of torch's own half-precision kernels sum a weight's
gradient in half precision, with an error that grows with the batch."""
_SLOPE = 0.005
"""Finite differences in fp64 are this good, even across a kink."""
_SLOPE_AS_MEANT = _SLOPE / 2
"""A module this far off in the reference is excused. Half the limit, so that one near it does not fail by chance."""
_STALE = 1 / 4
"""Of the limit on outputs. The same kernel runs twice here, so nothing but the weights can differ."""


def check_kernels(evidence: Evidence) -> Verdicts:
    yield from _compiled(evidence)
    # fp8 rounds the copy's operands too, and makes a whole step of some of the smallest differences between them.
    in_fp8 = {module.name for module in fp8_modules(evidence.probed(Fp8))}
    probes = [replace(x, modules=[y for y in x.modules if y.name not in in_fp8]) for x in evidence.probed(Modules)]
    yield from _unchecked(evidence, probes)
    if in_fp8:
        yield NotChecked(f"kernel-mismatch in {some(sorted(in_fp8), 3)}", "an fp32 copy would multiply in fp8 too")
    in_fp32 = evidence.precision == "fp32"
    limit = _IN_FP32 if in_fp32 else _ROUNDOFFS * FORMATS[band_format(evidence.precision)].roundoff
    # A detach or a straight-through estimator is wrong on purpose, in the reference too.
    in_reference = (module for probe in evidence.reference.probed(Modules) for module in probe.modules)
    as_meant = {module.name for module in in_reference if module.slope > _SLOPE_AS_MEANT}
    for probe in probes:
        yield from _stale(probe, _STALE * limit, evidence)
        for kind, threshold in (("output", limit), ("gradient", limit), ("slope", _SLOPE)):
            judged = [module for module in probe.modules if kind != "slope" or module.name not in as_meant]
            if wrong := [module for module in judged if threshold < getattr(module, kind) < math.inf]:
                finding = _mismatch(wrong, kind, threshold, probe.step)
                certain = kind == "output" or (kind == "gradient" and wrong[0].gradient > _GROSS)
                yield finding if certain else Suspect(finding, warn=False)
    yield from _miscompiled(evidence)  # last, since a module that is wrong when compiled alone says more


def _unchecked(evidence: Evidence, probes: list[Modules]) -> Verdicts:
    if broken := evidence.unprobed("modules", check="kernel-mismatch"):
        yield from broken
    elif not probes:
        deferred = [x.reason for x in evidence.probed(Unprobed) if x.probe == "modules"]
        yield NotChecked("kernel-mismatch", deferred[-1] if deferred else "no module could be compared")
    if raised := {name: kind for probe in probes for name, kind in probe.raised.items()}:
        yield NotChecked(f"kernel-mismatch in {some(list(raised), 3)}", f"its fp32 copy raised {min(raised.values())}")


def _mismatch(wrong: list[Compared], kind: str, limit: float, step: int) -> Finding:
    module = wrong[0]
    against = "finite differences of its own forward" if kind == "slope" else "its fp32 copy on the same input"
    part = "output" if kind == "output" else "gradient"
    how = ", when compiled alone," if module.compiled else ""
    seen = (
        f"The {part} of {module.name} ({module.type}){how} is {percent(getattr(module, kind))} away from {against}; "
        f"rounding explains up to {percent(limit)}.{more(len(wrong) - 1, 'module')}"
    )
    remedy = "Check that module's kernels, or run it in eager fp32."
    return found("kernel-mismatch", step, module.name, seen, remedy, expected=f"up to {percent(limit)}")


def _stale(probe: Modules, limit: float, evidence: Evidence) -> Verdicts:
    if stale := [module for module in probe.modules if module.stale > limit]:
        seen = (
            f"{module_text(stale[0].name)} does not compute with its current weights: "
            f"by step {probe.step} its output is "
            f"{percent(stale[0].stale)} away from what they give.{more(len(stale) - 1, 'module')}"
        )
        remedy = "Autocast keeps its casts until its outermost block ends. Wrap only the forward in it, not the loop."
        # It began at some step before the probe's.
        finding = found("stale-weights", None, stale[0].name, seen, remedy, expected=f"up to {percent(limit)}")
        in_autocast = any(step.in_autocast for step in evidence.trace.steps)
        yield finding if in_autocast else Suspect(finding, warn=False)


def _compiled(evidence: Evidence) -> Verdicts:
    notes = evidence.trace.notes
    if notes.get("compile_requested") and "graphs_unseen" in notes:
        yield NotChecked("compile-not-applied", str(notes["graphs_unseen"]), due=True)
    elif notes.get("compile_requested") and not notes.get("graphs"):
        seen = "torch.compile was called, but no graph was compiled, so everything ran eagerly."
        remedy = "Call the model that torch.compile returns, and check that dynamo is not off or suppressing errors."
        step = next(record.step for record in evidence.trace.records if record.notes.get("compile_requested"))
        yield found("compile-not-applied", step, None, seen, remedy)


def _miscompiled(evidence: Evidence) -> Verdicts:
    if (step := miscompiled_step(evidence)) is None:
        return
    first = [x for x in evidence.comparison.departures if x.step == step]
    departed = {x.subject for x in first if x.family == GRADIENT}
    last = next((name for name in reversed(evidence.reference.tensors) if name in departed), None)
    seen = "The compiled model goes wrong here, while the same case in eager mode stays in its bands."
    if any(x.family == LOSS for x in first):
        seen += " The forward already differs."
    elif last:
        seen += f" The last tensor with a wrong gradient is {last}."
    yield found(
        "kernel-mismatch", step, last, seen, "Leave that part uncompiled, and report it to the compiler's makers."
    )


def miscompiled_step(evidence: Evidence) -> int | None:
    eager = evidence.rerun(Purpose.EAGER)
    if eager is None or failing_step(eager.ranks) or excessive_skips(merged(eager.ranks)):
        return None
    if evidence.comparison_of(eager).departures:
        return None
    signs = [failing_step(evidence.ranks), *(x.step for x in evidence.comparison.departures[:1])]
    return min(filter(None, [*signs, *(x.step for x in excessive_skips(evidence.trace))]), default=None)
