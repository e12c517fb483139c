"""Checks each module against its own fp32 copy, and a compiled model against the same model in eager mode."""

from __future__ import annotations

import math
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent
from convcheck.core.formats import FORMATS, band_format
from convcheck.judge.checks.nonfinite import excessive_skips, failing_step
from convcheck.judge.checks.number_range import fp8_modules
from convcheck.judge.checks.places import describe_module_of_model
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.trace.events import Compared, Modules
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Fp8
from convcheck.trace.signals import GRADIENT, LOSS

_MAX_ROUNDOFFS = 16
"""A healthy module agrees with its fp32 copy within one unit roundoff. The margin allows for long sums."""
_MAX_FP32_ERROR = 5e-5
"""Two fp32 kernels differ by many fp32 roundoffs, but by far less than TF32 does."""
_LARGE_GRADIENT_ERROR = 0.25
"""A wrong gradient fails a case by itself only beyond this error. Some of torch's own kernels sum a weight's gradient
in half precision, with an error that grows with the batch."""
_MAX_SLOPE_ERROR = 0.005
"""Finite differences in fp64 are this accurate, even across a kink such as ReLU's."""
_INTENDED_SLOPE_ERROR = _MAX_SLOPE_ERROR / 2
"""A module with this slope error in the reference is excused. It is half the limit, so that noise cannot decide."""
_STALE_SHARE = 1 / 4
"""The limit for stale weights, as a share of the output limit. It is tighter because both runs use the same kernel."""


def check_kernels(evidence: Evidence) -> Verdicts:
    yield from _check_compile_ran(evidence)
    yield from _check_modules(evidence)
    # This comes last, because a module that fails when compiled alone locates the fault more precisely.
    yield from _check_against_eager(evidence)


def _check_modules(evidence: Evidence) -> Verdicts:
    # The copy of an fp8 module casts to fp8 too, which can magnify a tiny difference to a whole rounding interval.
    in_fp8 = {module.name for module in fp8_modules(evidence.probed(Fp8))}
    probes = [replace(x, modules=[y for y in x.modules if y.name not in in_fp8]) for x in evidence.probed(Modules)]
    yield from _list_unchecked_modules(evidence, probes, in_fp8)

    roundoff = FORMATS[band_format(evidence.precision)].roundoff
    limit = _MAX_FP32_ERROR if evidence.precision == "fp32" else _MAX_ROUNDOFFS * roundoff
    # A detach or a straight-through estimator disagrees with finite differences on purpose, in the reference too.
    in_reference = evidence.reference.probed(Modules) if evidence.baseline else []
    intended = {
        module.name for probe in in_reference for module in probe.modules if module.slope > _INTENDED_SLOPE_ERROR
    }
    for probe in sorted(probes, key=lambda x: x.step):
        yield from _check_stale_weights(probe, _STALE_SHARE * limit, evidence)
        if wrong := [x for x in probe.modules if limit < x.output < math.inf]:
            yield _mismatch_finding(wrong, "output", limit, probe.step)
        if wrong := [x for x in probe.modules if limit < x.gradient < math.inf]:
            finding = _mismatch_finding(wrong, "gradient", limit, probe.step)
            yield finding if wrong[0].gradient > _LARGE_GRADIENT_ERROR else Suspect(finding, warn=False)
        if wrong := [x for x in probe.modules if _MAX_SLOPE_ERROR < x.slope < math.inf and x.name not in intended]:
            yield Suspect(_mismatch_finding(wrong, "slope", _MAX_SLOPE_ERROR, probe.step), warn=False)


def _list_unchecked_modules(evidence: Evidence, probes: list[Modules], in_fp8: set[str]) -> Verdicts:
    yield from evidence.unprobed("modules", check="kernel-mismatch")
    if {x.step for x in probes if x.has_postponed} - {x.step for x in probes if not x.has_postponed}:
        reason = "they are compared when the run ends, and the program left without running its exit handlers"
        yield NotChecked("kernel-mismatch in the program's own modules", reason)
    if raised := {name: kind for probe in probes for name, kind in probe.raised.items()}:
        reason = f"an fp32 copy of the module raised {min(raised.values())}"
        yield NotChecked(f"kernel-mismatch in {evidence.modules_text(list(raised))}", reason)
    if in_fp8:
        reason = "a copy of an fp8 module multiplies in fp8 too, so there is no fp32 result to compare with"
        yield NotChecked(f"kernel-mismatch in {evidence.modules_text(sorted(in_fp8))}", reason)


def _mismatch_finding(wrong: list[Compared], measure: str, limit: float, step: int) -> Finding:
    """`measure` is the field of `Compared` that is over the limit."""
    module = wrong[0]
    name = _describe_compared(module) + (", when compiled alone," if module.compiled else "")
    error = percent(getattr(module, measure))
    if measure == "slope":
        seen = f"The gradient that {name} computes is {error} away from finite differences of its forward pass"
        remedy = "Check the module's backward pass, for example with torch.autograd.gradcheck."
    else:
        seen = f"The {measure} of {name} is {error} away from that of an fp32 copy of the module, on the same input"
        remedy = "Check the kernels that the module calls, or run it in fp32 and without torch.compile."
    seen += f"; rounding explains up to {percent(limit)}.{more(len(wrong) - 1, 'module')}"
    finding = found("kernel-mismatch", step, module.name, seen, remedy, expected=f"up to {percent(limit)}")
    return replace(finding, depends_on_dtype=measure != "slope" and not module.compiled)


def _describe_compared(module: Compared) -> str:
    return describe_module_of_model(module.name, module.type, module.model)


def _check_stale_weights(probe: Modules, limit: float, evidence: Evidence) -> Verdicts:
    stale = [module for module in probe.modules if module.stale > limit]
    if not stale:
        return
    seen = (
        f"By step {probe.step}, {_describe_compared(stale[0])} computes with outdated weights: its output is "
        f"{percent(stale[0].stale)} away from what its current weights give.{more(len(stale) - 1, 'module')}"
    )
    remedy = (
        "Autocast caches its casts of the weights until its outermost block ends. Wrap only the forward pass and the "
        "loss in autocast, not the training loop."
    )
    # The finding has no step, because the fault began at some step before the probe's.
    finding = found("stale-weights", None, stale[0].name, seen, remedy, expected=f"up to {percent(limit)}")
    yield finding if any(step.in_autocast for step in evidence.trace.steps) else Suspect(finding, warn=False)


def _check_compile_ran(evidence: Evidence) -> Verdicts:
    notes = evidence.trace.notes
    if not notes.get("compile_requested"):
        return
    if "graphs_unseen" in notes:
        yield NotChecked("compile-not-applied", str(notes["graphs_unseen"]), due=True)
    elif not notes.get("graphs"):
        seen = "The program calls torch.compile, but no graph was compiled, so everything ran in eager mode."
        remedy = (
            "Call the model that torch.compile returns, not the original. Check that TorchDynamo is not disabled, and "
            "does not suppress errors."
        )
        step = next(record.step for record in evidence.trace.records if record.notes.get("compile_requested"))
        yield found("compile-not-applied", step, None, seen, remedy)


def _check_against_eager(evidence: Evidence) -> Verdicts:
    if (step := miscompiled_step(evidence)) is None:
        return
    departures = [x for x in evidence.comparison.departures if x.step == step]
    wrong_gradients = {x.subject for x in departures if x.family == GRADIENT}
    last = next((name for name in reversed(evidence.reference.tensors) if name in wrong_gradients), None)
    seen = f"The compiled model goes wrong at step {step}, while the same case in eager mode matches the reference."
    if any(x.family == LOSS for x in departures):
        seen += " The loss already differs, so the fault is in the forward pass."
    elif last:
        seen += f" Of the tensors with a wrong gradient, {last} is nearest to the model's output."
    remedy = "Exclude that part of the model with torch.compiler.disable, and report the bug to the compiler's authors."
    yield found("kernel-mismatch", step, last, seen, remedy)


def miscompiled_step(evidence: Evidence) -> int | None:
    """Return the step at which a compiled run goes wrong, if its rerun in eager mode is healthy."""
    eager = evidence.rerun(Purpose.EAGER)
    if eager is None or failing_step(eager.ranks) or excessive_skips(merged(eager.ranks)):
        return None
    if evidence.comparison_of(eager).departures:
        return None
    steps = [
        failing_step(evidence.ranks),
        *(x.step for x in evidence.comparison.departures[:1]),
        *(x.step for x in excessive_skips(evidence.trace)),
    ]
    return min(filter(None, steps), default=None)


def describe_different_dropout_kernels(trace: Trace, reference: Trace) -> str | None:
    kernel, reference_kernel = (x.notes.get("attention_dropout") for x in (trace, reference))
    if not kernel or not reference_kernel or kernel == reference_kernel:
        return None
    return (
        f"It runs attention dropout in the {kernel} kernel and the reference runs it in the {reference_kernel} kernel, "
        "which draws different masks.\nSet the attention dropout to 0 in both, or allow the same kernels in both, "
        "including the memory-efficient or the math kernel."
    )
