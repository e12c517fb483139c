"""The loss ends where it does in fp32, allowing for fp32's own chaos."""

from __future__ import annotations

from convcheck.core.findings import NotChecked, Verdicts, found
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.facts.final_loss import Ending, losses_of, worse_endings
from convcheck.trace.signals import Series


def check(evidence: Evidence) -> Verdicts:
    twin_runs = (x for x in evidence.reruns if x.purpose in (Purpose.TWIN, Purpose.FP32_TWIN))
    if problem := next((x.problem for x in twin_runs if x.problem), None):
        reason = f"it ends above fp32's, and a twin that could tell why did not finish. {problem.splitlines()[0]}"
        yield NotChecked("final loss", reason.removesuffix("."), due=True)
        return
    for ending in worse_endings(evidence):
        twins, exact = (losses_of(evidence, x, ending.signal) for x in (Purpose.TWIN, Purpose.FP32_TWIN))
        if twins and exact and not ending.has_converged and ending.separates(twins, exact):
            name, steps = evidence.precision, f"steps {ending.at[0] + 1} to {ending.at[-1] + 1}"
            seen = (
                f"It ends worse than fp32: over {steps}, {ending.signal.in_words} averages "
                f"{ending.level(ending.case):.3g} against {ending.level(ending.reference):.3g}. Rounding to {name} is "
                f"enough to do that: {len(twins)} fp32 runs with that rounding added end at {_span(ending, twins)}, "
                f"and {len(exact)} that have it only in their first steps end at {_span(ending, exact)}."
            )
            remedy = (
                f"Keep the sensitive layers out of {name}, or train this model in fp32. To accept the cost, raise "
                "max_loss_gap (--max-loss-gap)."
            )
            expected = _span(ending, [ending.reference, *exact])
            yield found("precision-loss", None, None, seen, remedy, expected=expected)


def _span(ending: Ending, losses: list[Series]) -> str:
    levels = sorted(map(ending.level, losses))
    return " to ".join(dict.fromkeys([f"{levels[0]:.3g}", f"{levels[-1]:.3g}"]))
