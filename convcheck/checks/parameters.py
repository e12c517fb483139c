"""The same tensors are trained, and tied, as in the reference."""

from __future__ import annotations

import numpy as np

from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Verdicts, more
from convcheck.trace.signals import GRADIENT


def check(evidence: Evidence) -> Verdicts:
    yield from stale_optimizer(evidence)
    if evidence.trace.applied:
        yield from _ties(evidence)
        yield from _trained(evidence)


def stale_optimizer(evidence: Evidence) -> Verdicts:
    for model in evidence.trace.models:
        held = [x for x in model.tensors.values() if x.group is not None]
        orphans = [x for x in held if not x.in_model and not x.held_gradient]
        missed = [name for name, x in model.tensors.items() if x.group is None and x.gradient]
        missed = [name for name in missed if f"{GRADIENT}:{name}" in evidence.baseline.signals]
        if orphans and missed:
            yield Finding(
                "stale-optimizer",
                model.step,
                missed[0],
                f"The optimizer holds {len(orphans)} tensors that the model no longer uses, so {missed[0]} gets a "
                f"gradient but is never updated.{more(len(missed) - 1, 'tensor')}\n"
                "Build the optimizer after whatever replaces parameters: loading with assign=True, copying, resizing.",
            )
            return


def _ties(evidence: Evidence) -> Verdicts:
    ours, theirs = evidence.trace.tensors, evidence.reference.tensors
    for name in (name for name in theirs if name in ours):
        tensor, expected = ours[name][1], theirs[name][1]
        split = [alias for alias in expected.tied if alias in ours]
        joined = [alias for alias in tensor.tied if alias in theirs]
        if tensor.shape != expected.shape:
            message = f"{name} has shape {tensor.shape}, and {expected.shape} in the reference."
            yield Finding("parameters", 1, name, f"{message}\nAnother model needs a suite of its own.")
        elif split or joined:
            state = (
                "is tied to {} in the reference, but not here" if split else "is tied to {}, but not in the reference"
            )
            message = f"{name} {state.format((split or joined)[0])}."
            yield Finding(
                "parameters", 1, name, f"{message}\nTie weights again after any step that replaces parameters."
            )


def _trained(evidence: Evidence) -> Verdicts:
    ours, prefix = evidence.trace.tensors, f"{GRADIENT}:"
    expected = evidence.replay or evidence.baseline.signals
    stepped = {(x.optimizer, x.step) for x in evidence.trace.records if not x.skipped}
    absent, unheld, missing = [], [], {}
    for name, (optimizer, _) in evidence.reference.tensors.items():
        if prefix + name not in expected:
            continue
        seen = evidence.signals.get(prefix + name)
        if name not in ours:
            absent.append(name)
        elif ours[name][1].group is None and ours[name][1].gradient:
            unheld.append(name)
        elif seen is None and "parameters" in evidence.intended:
            continue  # frozen throughout, as meant. One that loses its gradient in mid-run is not.
        elif seen is None or np.isnan(seen).any():
            due = {int(at) + 1 for at in np.flatnonzero(expected[prefix + name] > 0)}
            given = {x.step for x in evidence.trace.records if name in x.gradients}
            if lacking := [step for step in due - given if (optimizer, step) in stepped]:
                missing[name] = min(lacking)
    extra = [x.removeprefix(prefix) for x in evidence.signals if x.startswith(prefix) and x not in expected]
    extra = [name for name in extra if prefix + name not in evidence.baseline.signals]

    if missing:
        name = min(missing, key=missing.__getitem__)
        yield Finding(
            "missing-gradient",
            missing[name],
            name,
            f"{name} gets no gradient, though it does in the reference.{more(len(missing) - 1, 'tensor')}\n"
            "Look for requires_grad=False, a detach, or a no_grad forward earlier in the same autocast block.",
        )
    for names, what in (
        (unheld, "gets a gradient, but no optimizer steps it"),
        (absent, "is trained in the reference, and not here"),
        (extra, "is trained here, but not in the reference"),
    ):
        if names:
            remedy = "Train the same tensors as the reference, or declare `intended: [parameters]`."
            yield Finding("parameters", 1, names[0], f"{names[0]} {what}.{more(len(names) - 1, 'tensor')}\n{remedy}")
