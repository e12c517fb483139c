"""The model starts from the reference's weights, trains the same parameters, and keeps its modes and buffers."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from convcheck.baseline.model import Baseline
from convcheck.core.findings import Verdicts, found, module_text, more, percent
from convcheck.core.formats import HALF_DTYPES, name_of
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Masters, Tensor
from convcheck.trace.reader import Trace
from convcheck.trace.signals import BUFFER, GRADIENT, Signals
from convcheck.trace.sketches import same_sketch


def same_values(ours: Tensor, theirs: Tensor) -> bool:
    return same_sketch(ours.start, theirs.start)


STALE = 0.01
"""More than rounding to bf16 moves a tensor in any direction."""


def find_other_starting_weights(evidence: Evidence) -> list[str]:
    """The tensors that start from other values. Where there are masters, it is theirs that count."""
    ours, theirs = evidence.trace.tensors, evidence.reference.tensors
    return [name for name in theirs if name in ours and not same_values(ours[name][1], theirs[name][1])]


def is_before_any_update(masters: Masters, evidence: Evidence) -> bool:
    return all(x.step >= masters.step for x in evidence.trace.applied)


def check_starting_weights(evidence: Evidence) -> Verdicts:
    if not (differing := find_other_starting_weights(evidence)):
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


def routed_tensors(baseline: Baseline) -> dict[str, list[str]]:
    """Each with its like: the tensors of its shape whose names differ from its own only in their numbers.

    A case may pass over an expert that no twin did, so what one of them shows holds for all of its like.
    """
    likes: dict[object, list[str]] = {}
    for name, (_, tensor) in baseline.reference.tensors.items():
        likes.setdefault((re.sub(r"\d+", "0", name), *tensor.shape), []).append(name)
    sporadic = {name for record in baseline.reference.records for name in record.sporadic}
    routed = [like for like in likes.values() if sporadic.intersection(like) or _take_turns(like, baseline)]
    return {name: like for like in routed for name in like}


def _take_turns(like: list[str], baseline: Baseline) -> bool:
    """Whether their gradients come and go in the reference, and not all together. Freezing changes that only once."""
    series = (baseline.signals.get(GRADIENT.of(name)) for name in like)
    patterns = {tuple(x > 0) for x in series if x is not None}
    return len(patterns) > 1 and any(np.count_nonzero(np.diff(pattern)) > 1 for pattern in patterns)


_TOO_MANY_MISSES = 4
"""Steps in a row. Rounding seldom takes an expert's last token at even one step at which every twin gave it one."""


def check_parameters(evidence: Evidence) -> Verdicts:
    if evidence.trace.applied:
        yield from _ties(evidence)
        yield from _trained(evidence)


def check_stale_optimizer(evidence: Evidence) -> Verdicts:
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


def check_train_mode(evidence: Evidence) -> Verdicts:
    for record, expected in evidence.paired:
        ours, theirs = record.eval_modules, expected.eval_modules
        # Counted, because a wrapper around the model changes the names.
        if not record.skipped and len(ours) != len(theirs):
            if len(ours) > len(theirs):
                mode, other, names = "eval", "train", list(Counter(ours) - Counter(theirs))
            else:
                mode, other, names = "train", "eval", list(Counter(theirs) - Counter(ours))
            seen = f"{module_text(names[0])} trains in {mode} mode, and in {other} mode in the reference."
            remedy = "Call model.train() again after each evaluation."
            yield found("mode", record.step, names[0], seen + more(len(names) - 1, "module"), remedy, expected=other)
            return


_ONCE = (
    "Put the statistics back after the recomputation, set the momentum to 0 during it, or leave the module out of it."
)


def check_buffers(evidence: Evidence) -> Verdicts:
    yield from _precision(evidence)
    yield from _recomputation(evidence)


def _precision(evidence: Evidence) -> Verdicts:
    ours = evidence.trace.buffers
    # A buffer that never changes is a constant, and is as good in half precision as a weight is.
    coarse = [
        name
        for name, dtype in evidence.reference.buffers.items()
        if name_of(dtype) == "fp32" and ours.get(name) in HALF_DTYPES and name in evidence.running_statistics
    ]
    if coarse:
        kept = f"{coarse[0]} is kept in {name_of(ours[coarse[0]])}"
        seen = f"{kept}, where small corrections to a running statistic round away.{more(len(coarse) - 1, 'buffer')}"
        remedy = "Keep BatchNorm in fp32, or declare `intended: [buffers]`."
        step = next(model.step for model in evidence.trace.models if coarse[0] in model.buffers)
        yield found("buffers", step, coarse[0], seen, remedy, expected="fp32")


def _recomputed(trace: Trace) -> dict[str, int]:
    """The step at which each module was first seen to do so, the earliest first."""
    steps: dict[str, int] = {}
    for record in trace.records:
        steps |= {name: record.step for name in record.recomputed if name not in steps}
    return steps


def _recomputation(evidence: Evidence) -> Verdicts:
    ours, theirs = _recomputed(evidence.trace), _recomputed(evidence.reference)
    if len(ours) == len(theirs):  # counted, because a wrapper around the model changes the names
        return
    twice, once = (ours, theirs) if len(ours) > len(theirs) else (theirs, ours)
    name = next(x for x in twice if x not in once)
    second_update = "updates its running statistics a second time when activation checkpointing recomputes it"
    if twice is ours:
        seen, remedy = f"{name} {second_update} in backward.", _ONCE
    else:
        seen, remedy = f"In the reference {name} {second_update}, and here it does not.", f"Mend the reference. {_ONCE}"
    seen += more(len(twice) - len(once) - 1, "module")
    # An older baseline does not say whether its reference did the same. Its statistics do.
    comparison = evidence.comparison
    if any(x.family == BUFFER and x.step <= comparison.departures[0].step for x in comparison.departures):
        yield found("buffers", twice[name], name, seen, remedy)
    elif not any(signal.family == BUFFER for signal in comparison.bands):
        yield found("buffers", twice[name], name, seen, remedy, severity="warning")
