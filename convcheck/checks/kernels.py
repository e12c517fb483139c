"""Each module agrees with its own fp32 replay, and a compiled model with the eager one."""

from __future__ import annotations

import math

from convcheck.baseline.bands import band_format, bands_of
from convcheck.baseline.comparison import Comparison
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, NotChecked, Suspect, Verdicts, more, percent, some
from convcheck.checks.scaling import hopeless_skips
from convcheck.checks.stability import failing_step
from convcheck.trace.events import Modules, Replayed, Unprobed
from convcheck.trace.signals import GRADIENT, LOSS, signals_of
from convcheck.trace.watch import ROUNDOFF

_ROUNDOFFS = 16
# Some of torch's own half-precision kernels sum a weight's gradient in half precision, with an error that grows with
# the batch. So it takes this much for a gradient alone to fail a case.
_GROSS = 0.25
_SLOPE = 0.005


def check(evidence: Evidence) -> Verdicts:
    yield from _compiled(evidence)
    probes = evidence.probed(Modules)
    given_up = [x for x in evidence.probed(Unprobed) if x.probe == "modules"]
    if broken := [x for x in given_up if not x.rerun]:
        yield NotChecked("kernel-mismatch", broken[0].reason, due=True)
    elif not probes:
        yield NotChecked("kernel-mismatch", given_up[-1].reason if given_up else "no module could be replayed")
    if raised := {name: kind for probe in probes for name, kind in probe.raised.items()}:
        yield NotChecked(
            f"kernel-mismatch in {some(list(raised), 3)}", f"its fp32 replay raised {min(raised.values())}"
        )
    # fp32 kernels differ among themselves by many fp32 roundoffs, yet by far less than TF32 does.
    limit = 5e-5 if evidence.precision == "fp32" else _ROUNDOFFS * ROUNDOFF[band_format(evidence.precision)]
    # A detach or a straight-through estimator is wrong on purpose, in the reference too.
    as_meant = {x.name for probe in evidence.reference.probed(Modules) for x in probe.modules if x.slope > _SLOPE / 2}
    for probe in probes:
        yield from _stale(probe, limit / 4, evidence)
        for kind, threshold in (("output", limit), ("gradient", limit), ("slope", _SLOPE)):
            judged = [module for module in probe.modules if kind != "slope" or module.name not in as_meant]
            if wrong := [module for module in judged if threshold < getattr(module, kind) < math.inf]:
                finding = _mismatch(wrong, kind, threshold, probe.step)
                certain = kind == "output" or (kind == "gradient" and wrong[0].gradient > _GROSS)
                yield finding if certain else Suspect(finding, warn=False)
    yield from compiler_is_to_blame(evidence)  # last, since a module that is wrong when compiled alone says more


def _mismatch(wrong: list[Replayed], kind: str, limit: float, step: int) -> Finding:
    module = wrong[0]
    against = "finite differences of its own forward" if kind == "slope" else "its fp32 replay on the same input"
    part = "output" if kind == "output" else "gradient"
    how = ", when compiled alone," if module.compiled else ""
    return Finding(
        "kernel-mismatch",
        step,
        module.name,
        f"The {part} of {module.name} ({module.type}){how} is {percent(getattr(module, kind))} away from {against}; "
        f"rounding explains up to {percent(limit)}.{more(len(wrong) - 1, 'module')}\n"
        "Check that module's kernels, or run it in eager fp32.",
    )


def _stale(probe: Modules, limit: float, evidence: Evidence) -> Verdicts:
    if stale := [module for module in probe.modules if module.stale > limit]:
        finding = Finding(
            "stale-weights",
            2,
            stale[0].name,
            f"{stale[0].name} does not compute with its current weights: by step {probe.step} its output is "
            f"{percent(stale[0].stale)} away from what they give.{more(len(stale) - 1, 'module')}\n"
            "Autocast keeps its casts until its outermost block ends. Wrap only the forward in it, not the loop.",
        )
        in_autocast = any(step.in_autocast for step in evidence.trace.steps)
        yield finding if in_autocast else Suspect(finding, warn=False)


def _compiled(evidence: Evidence) -> Verdicts:
    notes = evidence.trace.notes
    if notes.get("compile_requested") and "graphs_unseen" in notes:
        yield NotChecked("compile-not-applied", str(notes["graphs_unseen"]), due=True)
    elif notes.get("compile_requested") and not notes.get("graphs"):
        message = "torch.compile was called, but no graph was compiled, so everything ran eagerly."
        remedy = (
            "Call the model that torch.compile returns, and check that dynamo is not disabled or suppressing errors."
        )
        yield Finding("compile-not-applied", 1, None, f"{message}\n{remedy}")


def compiler_is_to_blame(evidence: Evidence) -> Verdicts:
    if evidence.eager is None or failing_step(evidence.eager) or hopeless_skips(evidence.eager[0]):
        return
    eager = Comparison(
        signals_of(evidence.eager, evidence.baseline.steps),
        bands_of(evidence.baseline, evidence.precision, evidence.eager_replay),
    )
    departures = evidence.comparison.departures
    signs = [failing_step(evidence.ranks), *(x.step for x in departures[:1])]
    step = min(filter(None, [*signs, *(x.step for x in hopeless_skips(evidence.trace))]), default=None)
    if step is None or any(x.signal in evidence.comparison.bands for x in eager.departures):
        return
    first = [x for x in departures if x.step == step]
    order = list(evidence.reference.tensors)
    tensors = sorted((x.subject for x in first if x.family == GRADIENT and x.subject in order), key=order.index)
    if any(x.family == LOSS for x in first):
        detail = " The forward already differs."
    else:
        detail = f" The last tensor with a wrong gradient is {tensors[-1]}." if tensors else ""
    yield Finding(
        "kernel-mismatch",
        step,
        tensors[-1] if tensors else None,
        f"The compiled model goes wrong here, while the same case in eager mode stays in its bands.{detail}\n"
        "Leave that part uncompiled, and report it to the compiler's makers.",
    )
