"""Facts about a run that its verdict alone does not tell."""

from __future__ import annotations

from collections.abc import Iterator

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import scale_text, some
from convcheck.checks.identity import final_weights
from convcheck.checks.underflow import safe_scales
from convcheck.results import NOT_JUDGED_LATER
from convcheck.suite.schema import Case
from convcheck.trace.events import Headroom


def notes_on(case: Case, evidence: Evidence) -> Iterator[str]:
    trace, said = evidence.trace, evidence.trace.notes
    if final_weights(evidence.ranks) == final_weights([evidence.reference]) != []:
        yield "Bit-identical to the baseline."
    other = evidence.same_as[1] if evidence.same_as else []
    if other and final_weights(evidence.ranks) == final_weights(other) != []:
        yield f"Ends in the same weights as {case.same_as}."
    if case.is_half and trace.environment.get("device") == "cpu":
        native = case.half_kernels == "native"
        yield "The CPU's native half-precision kernels ran." if native else "Half-precision kernels summed in fp32."
    if "xla_platform" in said:
        yield f"XLA compiled {said.get('xla_graphs')} graphs for {said['xla_platform']}."
    elif said.get("graphs"):
        yield f"Graphs compiled: {said['graphs']}."
    if said.get("tf32_overridden"):
        yield "The program switched TF32 on, and convcheck kept it off."
    if said.get("benchmark_overridden") and trace.environment.get("device") == "cuda":
        yield "The program switched cuDNN's benchmark mode on, and convcheck kept it off to be deterministic."
    if "attention_replaced" in said:
        yield (
            f"Determinism replaced the {said['attention_replaced']} attention kernel, which torch would have chosen. "
            "With `deterministic: false`, that one is tested."
        )
    for cause in sorted(set(case.intended) - evidence.intended):
        yield f"`intended: [{cause}]` excuses nothing: no such difference was seen."
    if case.command and trace.stop == "done":
        yield f"The program was stopped after step {len(trace.steps)}. {NOT_JUDGED_LATER}"
    if skipped := [step.step for step in trace.steps if step.skipped]:
        scales = [scale_text(step.scale) for step in trace.steps if step.scale]
        yield f"Skipped steps: {some(skipped)}." + (
            f" The scale went from {scales[0]} to {scales[-1]}." if scales else ""
        )
    probe = next((x for x in evidence.probed(Headroom) if not x.overflows), None)
    if probe and (safe := safe_scales(evidence, probe)):
        yield f"At step {probe.step}, loss scales up to {scale_text(safe[1])} are safe."
