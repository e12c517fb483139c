"""The case starts from the reference's weights."""

from __future__ import annotations

from convcheck.core.findings import Verdicts, found, more, percent
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.start import STALE, is_before_any_update, other_start
from convcheck.trace.events import Masters


def check(evidence: Evidence) -> Verdicts:
    if not (differing := other_start(evidence)):
        return
    name = differing[0]
    seen = f"{name} starts from other values than in the reference."
    remedy = "Use the same seed and initialisation, draw nothing extra before building it, and load no checkpoint."
    ours, theirs = (trace.tensors[name][1].quantised for trace in (evidence.trace, evidence.reference))
    if ours != theirs:
        seen = f"{name} is {_form(ours)} here, and {_form(theirs)} in the reference."
        remedy = "A quantised base is part of the model. Quantise the reference's alike, and let it compute in fp32."
    elif ours:
        seen = f"{name} is {_form(ours)} to other values than in the reference."
        remedy = "Quantise both from the same values, in the same dtype, and with the same settings."
    first = next((x for x in evidence.probed(Masters) if is_before_any_update(x, evidence)), None)
    if first and first.apart.get(name, 0.0) > STALE:
        seen = f"The master of {seen} The model's own copy is {percent(first.apart[name])} away from it."
        remedy = "Copy the model into its masters after anything that loads or sets its weights."
    # A tensor is sketched before its first update, so these are its values at step 1 too.
    yield found("starting-weights", 1, name, seen + more(len(differing) - 1, "tensor"), remedy)


def _form(quantised: str | None) -> str:
    return f"quantised ({quantised})" if quantised else "not quantised"
