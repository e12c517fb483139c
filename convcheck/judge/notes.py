"""Notes: facts about a run that help to read its verdict, and that are neither failures nor warnings."""

from __future__ import annotations

from collections.abc import Iterator

from convcheck.baseline.comparison import Comparison
from convcheck.core.findings import module_text, percent, scale_text, some
from convcheck.core.formats import FORMATS, FP16_MAX
from convcheck.core.results import Note
from convcheck.judge.checks import number_range
from convcheck.judge.checks.format_cost import worse_final_losses
from convcheck.judge.checks.model import describe_unmatched
from convcheck.judge.checks.reproducibility import final_weights
from convcheck.judge.checks.scaling import safe_scales
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.noise import notes_on_noise
from convcheck.suite.schema import Case
from convcheck.trace.events import Headroom
from convcheck.trace.reader import Trace


def notes_on(case: Case, evidence: Evidence, fails: bool = False) -> Iterator[Note]:
    trace, weights = evidence.trace, final_weights(evidence.ranks)
    is_identical = evidence.baseline is not None and weights == final_weights([evidence.reference])
    if weights and is_identical and not evidence.comparison.departures:
        yield Note("identical", "Bit-identical to the baseline.")
    if (partner := evidence.rerun(Purpose.PARTNER)) and weights and weights == final_weights(partner.ranks):
        yield Note("same-as", f"The final weights are the same as in {partner.case}.")
    if not fails:  # if the case fails, an unconfirmed departure may be an effect of the fault
        yield from _notes_on_chance(evidence.comparison)
    for tail in (x for x in worse_final_losses(evidence) if x.has_converged):
        levels = f"{tail.level(tail.case):.3g}, against {tail.level(tail.reference):.3g} in the reference"
        yield Note(
            "other", f"The loss ends at {levels}. It has fallen by more than 10,000 times, so this is not a failure."
        )
    if evidence.baseline and not fails and (unmatched := describe_unmatched(evidence)):
        yield Note("unmatched", f"{unmatched} Only the loss and the total norms cover those tensors.")
    yield from notes_on_noise(evidence)
    yield from _notes_on_kernels(case, trace)
    for cause in sorted(set(case.intended) - evidence.intended):
        yield Note("intent", f"`intended: [{cause}]` has no effect, because no such difference was found.")
    if case.force_amp:
        scaling = ", with dynamic loss scaling" if FORMATS[case.precision].needs_scale else ""
        since = f", from step {trace.first_step_in_format} on" if trace.first_step_in_format > 1 else ""
        yield Note("forced", f"convcheck ran the model's forward pass under {case.precision} autocast{scaling}{since}.")
    if case.command and trace.stop == "done":
        later = "If it trains a second model or stage after that, that part was not judged."
        yield Note("stopped", f"The program was stopped after step {len(trace.steps)}. {later}")
    if skipped := [step.step for step in trace.steps if step.skipped]:
        scales = [scale_text(step.scale) for step in trace.steps if step.scale]
        went = f" The scale went from {scales[0]} to {scales[-1]}." if scales else ""
        yield Note("scale", f"Skipped steps: {some(skipped)}.{went}")
    probe = next((x for x in evidence.probed(Headroom) if not x.overflows), None)
    if probe and (safe := safe_scales(evidence, probe)):
        yield Note("scale", f"At step {probe.step}, loss scales up to {scale_text(safe[1])} are safe.")
    yield from _notes_on_fp16_range(evidence)


def _notes_on_fp16_range(evidence: Evidence) -> Iterator[Note]:
    scaled = ", with the loss scale," if number_range.uses_loss_scale(evidence) else ""
    if activations := number_range.activation_peaks(evidence):
        yield Note("range", f"The largest finite fp16 activation was {_describe_peak(activations[0])}.")
    if gradients := number_range.gradient_peaks(evidence):
        is_on_purpose = any(x.scaler for x in evidence.trace.records) and gradients[0].largest > FP16_MAX / 4
        remark = " A dynamic scale keeps it near the limit on purpose." if is_on_purpose else ""
        yield Note("range", f"The largest fp16 gradient{scaled} was {_describe_peak(gradients[0])}.{remark}")


def _describe_peak(sizes: number_range.Sizes) -> str:
    size, limit, place = float(f"{sizes.largest:.3g}"), FP16_MAX, sizes.place
    where = module_text(place.module, place.module_class) if place.module else place.source or place.operator
    return f"{size:,g} ({percent(size / limit)} of {limit:,.0f}), in {where}"


def _notes_on_chance(comparison: Comparison) -> Iterator[Note]:
    """Explain why a case passes although it used more than its band, for the signal that used the most."""
    if not comparison.confirming or comparison.departures or comparison.band_used <= 1:
        return
    peak, reruns = comparison.peak, len(comparison.confirming)
    left = f"At step {peak.step}, {peak.signal.in_words} used {percent(comparison.band_used)} of its band."
    vetoes = f"{comparison.count_vetoes(peak)} of {reruns} did not"
    yield Note("chance", f"{left} That is a failure only if all reruns with other rounding show it too, and {vetoes}.")


def _notes_on_kernels(case: Case, trace: Trace) -> Iterator[Note]:
    facts, device = trace.notes, trace.environment.get("device")
    if case.is_half and device == "cpu" and case.half_kernels == "native":
        yield Note("kernels", "The CPU's native half-precision kernels ran.")
    elif case.is_half and device == "cpu":
        yield Note("kernels", "On the CPU, half-precision matmuls accumulated in fp32, as they do on tensor cores.")
    if "xla_platform" in facts:
        yield Note("xla", f"XLA compiled {facts.get('xla_graphs')} graphs for {facts['xla_platform']}.")
    elif facts.get("graphs"):
        yield Note("compiled", f"torch.compile compiled {facts['graphs']} graph{'s' * (facts['graphs'] != 1)}.")
    if case.is_half and (kernel := facts.get("attention_dropout")):
        kept = f"Attention with dropout was restricted to the {kernel} kernel, which draws the same masks as in fp32."
        yield Note("kernels", f"{kept} To test the kernel that torch would choose, set that dropout to 0.")
    yield from notes_on_overrides(trace)


def notes_on_overrides(trace: Trace) -> Iterator[Note]:
    """Describe the settings of the program that convcheck overrode."""
    facts, device = trace.notes, trace.environment.get("device")
    if facts.get("tf32_overridden"):
        yield Note("tf32", "The program enabled TF32, and convcheck kept it off.")
    if facts.get("benchmark_overridden") and device == "cuda":
        kept = "The program enabled cuDNN's benchmark mode, and convcheck kept it off to be deterministic."
        yield Note("kernels", kept)
    if kernel := facts.get("attention_replaced"):
        replaced = f"Deterministic mode ruled out torch's choice, the {kernel} attention kernel."
        yield Note("kernels", f"{replaced} Set `deterministic: false` to test that kernel.")
