"""The same tensors are trained, and tied, as in the reference."""

from __future__ import annotations

import numpy as np

from convcheck.core.findings import Verdicts, found, more
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.routing import routed_tensors
from convcheck.trace.signals import GRADIENT, Signals

_TOO_MANY_MISSES = 4
"""Steps in a row. Rounding seldom takes an expert's last token at even one step at which every twin gave it one."""


def check(evidence: Evidence) -> Verdicts:
    if evidence.trace.applied:
        yield from _ties(evidence)
        yield from _trained(evidence)


def stale_optimizer(evidence: Evidence) -> Verdicts:
    for model in evidence.trace.models:
        held = [x for x in model.tensors.values() if x.group is not None]
        orphans = [x for x in held if not x.in_model and not x.held_gradient]
        missed = [name for name, x in model.tensors.items() if x.group is None and x.gradient]
        if any(name.family == GRADIENT and name.subject for name in evidence.baseline.signals):  # or it trains none
            missed = [name for name in missed if GRADIENT.of(name) in evidence.baseline.signals]
        if orphans and missed:
            yield found(
                "stale-optimizer",
                model.step,
                missed[0],
                f"The optimizer holds {len(orphans)} tensors that the model no longer uses, so {missed[0]} gets a "
                f"gradient but is never updated.{more(len(missed) - 1, 'tensor')}",
                "Build the optimizer after whatever replaces parameters: sharding, loading with assign=True, a copy.",
            ).at_call("The optimizer was built", model.built)
            return


def _first_seen(name: str, evidence: Evidence) -> int:
    return next(model.step for model in evidence.trace.models if name in model.tensors)


def _first_trained(name: str, signals: Signals) -> int | None:
    steps = np.flatnonzero(~np.isnan(signals[GRADIENT.of(name)]))
    return int(steps[0]) + 1 if steps.size else None


def _ties(evidence: Evidence) -> Verdicts:
    ours, theirs = evidence.trace.tensors, evidence.reference.tensors
    for name in (name for name in theirs if name in ours):
        tensor, expected = ours[name][1], theirs[name][1]
        step = _first_seen(name, evidence)
        split = [alias for alias in expected.tied if alias in ours]
        joined = [alias for alias in tensor.tied if alias in theirs]
        if tensor.shape != expected.shape:
            message = f"{name} has shape {tensor.shape}, and {expected.shape} in the reference."
            remedy = "Another model needs a suite of its own."
            yield found("parameters", step, name, message, remedy, expected=str(expected.shape))
        elif split or joined:
            state = (
                "is tied to {} in the reference, but not here" if split else "is tied to {}, but not in the reference"
            )
            message = f"{name} {state.format((split or joined)[0])}."
            yield found("parameters", step, name, message, "Tie weights again after any step that replaces parameters.")


def _trained(evidence: Evidence) -> Verdicts:
    ours = evidence.trace.tensors
    expected = evidence.replay or evidence.baseline.signals
    stepped = {(x.optimizer, x.step) for x in evidence.trace.records if not x.skipped}
    routed = routed_tensors(evidence.baseline)
    absent, unheld, missing = {}, {}, {}
    for name, (optimizer, _) in evidence.reference.tensors.items():
        if GRADIENT.of(name) not in expected:
            continue
        seen = evidence.signals.get(GRADIENT.of(name))
        if name not in ours:
            absent[name] = _first_trained(name, expected)
        elif ours[name][1].group is None and ours[name][1].gradient:
            unheld[name] = _first_seen(name, evidence)
        elif seen is None and "parameters" in evidence.intended:
            continue  # frozen throughout, as meant. One that loses its gradient in mid-run is not.
        elif seen is None or np.isnan(seen).any():
            due = {int(at) + 1 for at in np.flatnonzero(expected[GRADIENT.of(name)] > 0)}
            given = {x.step for x in evidence.trace.records if name in x.gradients}
            due = {step for step in due if (optimizer, step) in stepped}
            # Without twins, nothing shows which tensors rounding can leave without a sample.
            like = routed.get(name, None if evidence.has_twins or seen is None else [name])
            lacking = _beyond_routing(name, like, due, evidence) if like else due - given
            if lacking:
                missing[name] = min(lacking)
    unexpected = (x for x in evidence.signals if x not in expected and x not in evidence.baseline.signals)
    # A flat buffer of gradients, such as DeepSpeed's, has zeros for a tensor that the model does not use.
    trained = (x.subject for x in unexpected if x.family == GRADIENT and x.subject and np.any(evidence.signals[x] > 0))
    extra = {name: _first_trained(name, evidence.signals) for name in trained if name not in routed}

    if missing:
        name = min(missing, key=missing.__getitem__)
        yield found(
            "missing-gradient",
            missing[name],
            name,
            f"{name} gets no gradient, though it does in the reference.{more(len(missing) - 1, 'tensor')}",
            "Look for requires_grad=False, a detach, or a no_grad forward earlier in the same autocast block.",
        )
    for steps, what in (
        (unheld, "gets a gradient, but no optimizer steps it"),
        (absent, "is trained in the reference, and not here"),
        (extra, "is trained here, but not in the reference"),
    ):
        if steps:
            name, step = next(iter(steps.items()))
            remedy = "Train the same tensors as the reference, or declare `intended: [parameters]`."
            yield found("parameters", step, name, f"{name} {what}.{more(len(steps) - 1, 'tensor')}", remedy)


def _beyond_routing(name: str, like: list[str], due: set[int], evidence: Evidence) -> set[int]:
    """The steps from which it lacks a gradient for longer than chance explains, or at which all of its like do."""
    sure = sorted(due - {x.step for x in evidence.reference.records if name in x.sporadic})
    given = {x.step for x in evidence.trace.records if name in x.gradients}
    stretches = (sure[at : at + _TOO_MANY_MISSES] for at in range(len(sure) - _TOO_MANY_MISSES + 1))
    lacking = {stretch[0] for stretch in stretches if given.isdisjoint(stretch)}
    for step in set(sure) - given:
        records = [x for x in evidence.trace.records if x.step == step]
        others = (evidence.baseline.signals.get(GRADIENT.of(x)) for x in like if x != name)
        is_one_of_several = any(x is not None and x[step - 1] > 0 for x in others)
        if is_one_of_several and all(x.gradients.keys().isdisjoint(like) for x in records):
            lacking.add(step)
    # A run that has left its bands for another reason routes its samples in its own way.
    first = evidence.comparison.first if lacking else None
    last_given = max((step for step in given if step < min(lacking, default=0)), default=0)
    return set() if first and first.step <= last_given else lacking
