"""Facts about a run that its verdict alone does not tell."""

from __future__ import annotations

from collections.abc import Iterator

from convcheck.baseline.comparison import Comparison
from convcheck.core.findings import module_text, percent, scale_text, some
from convcheck.core.formats import FORMATS
from convcheck.core.results import Note
from convcheck.judge.checks import number_range
from convcheck.judge.checks.format_cost import worse_final_losses
from convcheck.judge.checks.reproducibility import final_weights
from convcheck.judge.checks.scaling import safe_scales
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.suite.schema import Case
from convcheck.trace.events import Headroom
from convcheck.trace.reader import Trace


def notes_on(case: Case, evidence: Evidence, fails: bool = False) -> Iterator[Note]:
    trace, weights = evidence.trace, final_weights(evidence.ranks)
    if weights and weights == final_weights([evidence.reference]) and not evidence.comparison.departures:
        yield Note("identical", "Bit-identical to the baseline.")
    if (partner := evidence.rerun(Purpose.PARTNER)) and weights and weights == final_weights(partner.ranks):
        yield Note("same-as", f"Ends in the same weights as {partner.case}.")
    if not fails:  # where the format costs too much, its rounding is no mere chance
        yield from _on_chance(evidence.comparison)
    for ending in (x for x in worse_final_losses(evidence) if x.has_converged):
        levels = f"{ending.level(ending.case):.3g}, against {ending.level(ending.reference):.3g} in fp32"
        yield Note(
            "other", f"The loss ends at {levels}. It has fallen more than ten-thousandfold, so that is no failure."
        )
    yield from _on_kernels(case, trace)
    for cause in sorted(set(case.intended) - evidence.intended):
        yield Note("intent", f"`intended: [{cause}]` excuses nothing: no such difference was seen.")
    if case.force_amp:
        scaling = ", with dynamic loss scaling" if FORMATS[case.precision].needs_scale else ""
        yield Note("forced", f"convcheck ran each outermost forward under {case.precision} autocast{scaling}.")
    if case.command and trace.stop == "done":
        later = "Any second model or stage that it would have trained later was never judged."
        yield Note("stopped", f"The program was stopped after step {len(trace.steps)}. {later}")
    if skipped := [step.step for step in trace.steps if step.skipped]:
        scales = [scale_text(step.scale) for step in trace.steps if step.scale]
        went = f" The scale went from {scales[0]} to {scales[-1]}." if scales else ""
        yield Note("scale", f"Skipped steps: {some(skipped)}.{went}")
    probe = next((x for x in evidence.probed(Headroom) if not x.overflows), None)
    if probe and (safe := safe_scales(evidence, probe)):
        yield Note("scale", f"At step {probe.step}, loss scales up to {scale_text(safe[1])} are safe.")
    yield from _on_range(evidence)


def _on_range(evidence: Evidence) -> Iterator[Note]:
    scaled = ", with the loss scale," if number_range.uses_loss_scale(evidence) else ""
    if activations := number_range.activation_peaks(evidence):
        yield Note("range", f"The largest fp16 activation was {_near_limit(activations[0])}.")
    if gradients := number_range.gradient_peaks(evidence):
        is_meant = any(x.scaler for x in evidence.trace.records) and gradients[0].largest > number_range.LARGEST / 4
        remark = " A dynamic scale keeps it near the limit on purpose." if is_meant else ""
        yield Note("range", f"The largest fp16 gradient{scaled} was {_near_limit(gradients[0])}.{remark}")


def _near_limit(sizes: number_range.Sizes) -> str:
    size, limit, place = float(f"{sizes.largest:.3g}"), number_range.LARGEST, sizes.place
    where = module_text(place.module) if place.module else place.source or place.operator
    return f"{size:,g} ({percent(size / limit)} of {limit:,.0f}), in {where}"


def _on_chance(comparison: Comparison) -> Iterator[Note]:
    if not comparison.confirming or comparison.departures:
        return
    if first := Comparison(comparison.signals, comparison.bands).first:
        left = f"At step {first.step}, {first.signal.in_words} left its band"
        yield Note("chance", f"{left} by chance: reruns with other rounding do not confirm it.")


def _on_kernels(case: Case, trace: Trace) -> Iterator[Note]:
    said, device = trace.notes, trace.environment.get("device")
    if case.is_half and device == "cpu" and case.half_kernels == "native":
        yield Note("kernels", "The CPU's native half-precision kernels ran.")
    elif case.is_half and device == "cpu":
        yield Note("kernels", "Half-precision kernels summed in fp32.")
    if "xla_platform" in said:
        yield Note("xla", f"XLA compiled {said.get('xla_graphs')} graphs for {said['xla_platform']}.")
    elif said.get("graphs"):
        yield Note("compiled", f"Graphs compiled: {said['graphs']}.")
    if case.is_half and (kernel := said.get("attention_dropout")):
        kept = f"Attention with dropout was kept to the {kernel} kernel, which draws the same masks as in fp32."
        yield Note("kernels", f"{kept} To test the kernel that torch would choose, set that dropout to 0.")
    yield from overridden(trace)


def overridden(trace: Trace) -> Iterator[Note]:
    """What the program would have done otherwise, had it not been watched."""
    said, device = trace.notes, trace.environment.get("device")
    if said.get("tf32_overridden"):
        yield Note("tf32", "The program switched TF32 on, and convcheck kept it off.")
    if said.get("benchmark_overridden") and device == "cuda":
        kept = "The program switched cuDNN's benchmark mode on, and convcheck kept it off to be deterministic."
        yield Note("kernels", kept)
    if "attention_replaced" in said:
        replaced = (
            f"Determinism replaced the {said['attention_replaced']} attention kernel, which torch would have chosen."
        )
        yield Note("kernels", f"{replaced} With `deterministic: false`, that one is tested.")
