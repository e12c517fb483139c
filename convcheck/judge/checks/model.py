"""Checks the model against the reference's: starting weights, trained parameters, train or eval mode, and buffers."""

from __future__ import annotations

import math
import re
from collections import Counter

import numpy as np

from convcheck.baseline.model import Baseline
from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more, percent, some
from convcheck.core.formats import HALF_DTYPES, name_of
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Masters, Step, Tensor
from convcheck.trace.reader import Trace
from convcheck.trace.signals import BUFFER, GRADIENT, LOSS, Signals
from convcheck.trace.sketches import same_sketch

STALE = 0.01
"""A parameter that is farther than this share from its master weights is stale. Rounding to bf16 moves it less."""
_SAME_SQUARES = 1e-4
"""The same starting values, grouped into other tensors, give the same sum of squares within this share."""
_TOO_MANY_IDLE_STEPS = 4
"""An expert is faulty if it gets no gradient for this many steps in a row at which it got one in every twin."""


def check_starting_weights(evidence: Evidence) -> Verdicts:
    if not any(tensor.start for _, tensor in evidence.reference.tensors.values()):
        reason = (
            "two runs of the reference start from different weights" if evidence.noise else "they were not recorded"
        )
        yield NotChecked("starting-weights", reason)
    if not (differing := find_other_starting_weights(evidence)):
        return
    name = differing[0]
    actual, expected = (trace.tensors[name][1].quantised for trace in (evidence.trace, evidence.reference))
    masters = next((x for x in evidence.probed(Masters) if is_before_any_update(x, evidence)), None)
    if masters and masters.apart.get(name, 0.0) > STALE:
        seen = (
            f"The master weights of {name} start from different values than in the reference, and are "
            f"{percent(masters.apart[name])} away from the model's own copy."
        )
        remedy = "Copy the model into its master weights after anything that loads or sets its weights."
    elif actual != expected:
        seen = f"{name} is {_describe_quantisation(actual)}, but {_describe_quantisation(expected)} in the reference."
        remedy = "Quantise the reference's weights in the same way, and let it compute in fp32."
    elif actual:
        seen = f"{name} is {_describe_quantisation(actual)} to different values than in the reference."
        remedy = "Quantise both models from the same values, in the same dtype and with the same settings."
    else:
        seen = f"{name} starts from different values than in the reference."
        remedy = (
            "Use the reference's seed, initialisation and checkpoint, and draw no extra random numbers before "
            "building the model."
        )
    # A tensor is measured before its first update, so it already had these values at step 1.
    yield found("starting-weights", 1, name, seen + more(len(differing) - 1, "tensor"), remedy)


def find_other_starting_weights(evidence: Evidence) -> list[str]:
    """Return the tensors whose initial values, or master weights if they have any, differ from the reference's."""
    if evidence.baseline is None:
        return []
    tensors = evidence.trace.tensors
    return [
        name
        for name, (_, expected) in evidence.reference.tensors.items()
        if name in tensors and not same_sketch(tensors[name][1].start, expected.start)
    ]


def is_before_any_update(masters: Masters, evidence: Evidence) -> bool:
    return all(x.step >= masters.step for x in evidence.trace.applied)


def _describe_quantisation(quantised: str | None) -> str:
    return f"quantised ({quantised})" if quantised else "not quantised"


def check_stale_optimizer(evidence: Evidence) -> Verdicts:
    """Report each optimizer that was built before the model's parameters were replaced."""
    signals = evidence.reference_signals if evidence.baseline else {}
    reference_trains = any(name.family == GRADIENT and name.subject for name in signals)
    for model in evidence.trace.models:
        orphans = [x for x in model.tensors.values() if x.group is not None and not x.in_model and not x.held_gradient]
        never_updated = [
            name
            for name, tensor in model.tensors.items()
            if tensor.group is None and tensor.gradient and (GRADIENT.of(name) in signals or not reference_trains)
        ]
        if orphans and never_updated:
            seen = (
                f"The optimizer holds {len(orphans)} tensors that the model no longer uses, so {never_updated[0]} "
                f"gets a gradient but is never updated.{more(len(never_updated) - 1, 'tensor')}"
            )
            remedy = (
                "Build the optimizer after anything that replaces the model's parameters, such as sharding, "
                "load_state_dict(assign=True) or a deep copy."
            )
            finding = found("stale-optimizer", model.step, never_updated[0], seen, remedy)
            yield finding.at_call("The optimizer was built", model.built)


def check_parameters(evidence: Evidence) -> Verdicts:
    if evidence.trace.applied:
        yield from _check_shapes_and_ties(evidence)
        yield from _check_missing_gradients(evidence)
        yield from _check_trained_set(evidence)
        yield from _check_unmatched(evidence)


def _find_unmatched(evidence: Evidence) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the trained tensors that only the case has, and those that only the reference has, if both have some."""
    own, expected = evidence.trace.tensors, evidence.reference.tensors
    only_own, only_expected = (
        {name: x for name, (_, x) in tensors.items() if name not in other and x.group is not None}
        for tensors, other in ((own, expected), (expected, own))
    )
    return (only_own, only_expected) if only_own and only_expected else ({}, {})


def describe_unmatched(evidence: Evidence) -> str | None:
    own, expected = (
        f"{some(list(x), 3)} ({_count_values(x):,} values)" if x else "" for x in _find_unmatched(evidence)
    )
    return (
        f"The models' parameters do not correspond: this run has {own}, and the reference {expected}." if own else None
    )


def _count_values(tensors: dict[str, Tensor]) -> int:
    return sum(math.prod(x.shape) for x in tensors.values())


def _check_unmatched(evidence: Evidence) -> Verdicts:
    """Report parameters that do not correspond, as after fusing Q, K and V. The loss and total norms judge them."""
    if (seen := describe_unmatched(evidence)) is None:
        return
    own, expected = _find_unmatched(evidence)
    reason = "the other model has none with the same name, or with the same shape and starting values"
    yield NotChecked(f"the gradients and updates of {some(list(own), 3)}", reason)
    squares = [sum(x.start[0] if x.start else math.nan for x in side.values()) for side in (own, expected)]
    if _count_values(own) != _count_values(expected):
        remedy = "Train the same parameters as the reference. If this is deliberate, declare `intended: [parameters]`."
        yield Suspect(found("parameters", 1, next(iter(expected)), seen, remedy))
    elif abs(squares[0] - squares[1]) > _SAME_SQUARES * squares[1]:
        norms = " against ".join(f"{math.sqrt(x):.5g}" for x in squares)
        seen = f"{seen} They also start from different values, with a total norm of {norms}."
        remedy = "Load the reference's starting weights into this model. The same seed fills other shapes differently."
        yield Suspect(found("starting-weights", 1, next(iter(expected)), seen, remedy), warn=False)


def _check_shapes_and_ties(evidence: Evidence) -> Verdicts:
    tensors, reference = evidence.trace.tensors, evidence.reference.tensors
    for name in (name for name in reference if name in tensors):
        tensor, expected = tensors[name][1], reference[name][1]
        step = _first_recorded_step(name, evidence)
        if tensor.shape != expected.shape:
            seen = f"{name} has shape {tensor.shape}, but {expected.shape} in the reference."
            remedy = "A different model needs its own reference. In a suite, move this case to a suite of its own."
            yield found("parameters", step, name, seen, remedy, expected=str(expected.shape))
        elif alias := next((x for x in expected.tied if x in tensors), None):
            seen = f"{name} is tied to {alias} in the reference, but not in this run."
            yield found("parameters", step, name, seen, "Tie the weights again after anything that replaces them.")
        elif alias := next((x for x in tensor.tied if x in reference), None):
            seen = f"{name} is tied to {alias} in this run, but not in the reference."
            yield found("parameters", step, name, seen, "Tie the same weights as the reference does.")


def _check_trained_set(evidence: Evidence) -> Verdicts:
    tensors, expected = evidence.trace.tensors, evidence.replay or evidence.reference_signals
    absent, unoptimized, unmatched = {}, {}, {name for side in _find_unmatched(evidence) for name in side}
    for name in (
        name for name in evidence.reference.tensors if GRADIENT.of(name) in expected and name not in unmatched
    ):
        if name not in tensors:
            absent[name] = _first_trained_step(name, expected)
        elif tensors[name][1].group is None and tensors[name][1].gradient:
            unoptimized[name] = _first_recorded_step(name, evidence)
    experts = _find_experts(evidence.required_baseline)
    extra = {
        signal.subject: _first_trained_step(signal.subject, evidence.signals)
        for signal, norms in evidence.signals.items()
        if signal.family == GRADIENT
        and signal.subject
        and signal.subject not in experts
        and signal.subject not in unmatched
        # A flat gradient buffer, such as DeepSpeed's, holds zeros for a tensor that the model does not use.
        if signal not in expected and signal not in evidence.reference_signals and np.any(norms > 0)
    }
    remedy = "Train the same parameters as the reference. If this is deliberate, declare `intended: [parameters]`."
    for steps, problem in (
        (unoptimized, "gets a gradient, but is in no optimizer's parameter groups"),
        (absent, "is trained in the reference, but not in this run"),
        (extra, "is trained in this run, but not in the reference"),
    ):
        if steps:
            name, step = next(iter(steps.items()))
            yield found("parameters", step, name, f"{name} {problem}.{more(len(steps) - 1, 'tensor')}", remedy)


def _check_missing_gradients(evidence: Evidence) -> Verdicts:
    tensors, expected = evidence.trace.tensors, evidence.replay or evidence.reference_signals
    applied = {(x.optimizer, x.step) for x in evidence.trace.records if not x.skipped}
    experts = _find_experts(evidence.required_baseline)
    first_missing = {}
    for name, (optimizer, _) in evidence.reference.tensors.items():
        if GRADIENT.of(name) not in expected or name not in tensors:
            continue
        if tensors[name][1].group is None and tensors[name][1].gradient:
            continue  # _check_trained_set reports a tensor that no optimizer holds
        norms = evidence.signals.get(GRADIENT.of(name))
        if norms is None and "parameters" in evidence.intended:
            continue  # frozen throughout, as declared; losing the gradient in mid-run is still a fault
        if norms is not None and not np.isnan(norms).any():
            continue
        due = {int(index) + 1 for index in np.flatnonzero(expected[GRADIENT.of(name)] > 0)}
        due = {step for step in due if (optimizer, step) in applied}
        received = {x.step for x in evidence.trace.records if name in x.gradients}
        # Without twins the experts are unknown, so any tensor that sometimes has a gradient may be one.
        peers = experts.get(name, None if evidence.has_twins or norms is None else [name])
        missing = _find_unexplained_idle_steps(name, peers, due, received, evidence) if peers else due - received
        if missing:
            first_missing[name] = min(missing)
    if first_missing:
        name = min(first_missing, key=first_missing.__getitem__)
        seen = f"{name} gets no gradient, but it gets one in the reference.{more(len(first_missing) - 1, 'tensor')}"
        remedy = (
            "Check that it requires a gradient, that the loss depends on it, and that no forward under no_grad comes "
            "earlier in the same autocast block."
        )
        yield found("missing-gradient", first_missing[name], name, seen, remedy)


def _first_recorded_step(name: str, evidence: Evidence) -> int:
    return next(model.step for model in evidence.trace.models if name in model.tensors)


def _first_trained_step(name: str, signals: Signals) -> int | None:
    indices = np.flatnonzero(~np.isnan(signals[GRADIENT.of(name)]))
    return int(indices[0]) + 1 if indices.size else None


def _find_experts(baseline: Baseline) -> dict[str, list[str]]:
    """Map each expert's tensor (one that gets a gradient only when samples are routed to it) to its peers.

    Peers have the same shape, and names that differ only in their numbers. A healthy run may leave an expert idle that
    no twin did, so if one peer is ever idle, all of them count as experts.
    """
    by_role: dict[object, list[str]] = {}
    for name, (_, tensor) in baseline.reference.tensors.items():
        by_role.setdefault((re.sub(r"\d+", "0", name), *tensor.shape), []).append(name)
    sporadic = {name for record in baseline.reference.records for name in record.sporadic}
    groups = [peers for peers in by_role.values() if sporadic.intersection(peers) or _take_turns(peers, baseline)]
    return {name: peers for peers in groups for name in peers}


def _take_turns(peers: list[str], baseline: Baseline) -> bool:
    """Whether the reference's peers get gradients at different steps. A single change may be only (un)freezing."""
    series = (baseline.signals.get(GRADIENT.of(name)) for name in peers)
    patterns = {tuple(x > 0) for x in series if x is not None}
    return len(patterns) > 1 and any(np.count_nonzero(np.diff(pattern)) > 1 for pattern in patterns)


def _find_unexplained_idle_steps(
    name: str, peers: list[str], due: set[int], received: set[int], evidence: Evidence
) -> set[int]:
    """Return the steps from which an expert is idle for too long, or at which all of its peers are idle too."""
    certain = sorted(due - {x.step for x in evidence.reference.records if name in x.sporadic})
    windows = (certain[i : i + _TOO_MANY_IDLE_STEPS] for i in range(len(certain) - _TOO_MANY_IDLE_STEPS + 1))
    idle = {window[0] for window in windows if received.isdisjoint(window)}
    others_in_reference = [evidence.reference_signals.get(GRADIENT.of(peer)) for peer in peers if peer != name]
    for step in set(certain) - received:
        another_was_active = any(x is not None and x[step - 1] > 0 for x in others_in_reference)
        all_are_idle = all(x.gradients.keys().isdisjoint(peers) for x in evidence.trace.records if x.step == step)
        if another_was_active and all_are_idle:
            idle.add(step)
    # A run that has already left its bands for another reason routes its samples differently.
    first = evidence.comparison.first if idle else None
    last_active = max((step for step in received if step < min(idle, default=0)), default=0)
    return set() if first and first.step <= last_active else idle


def check_train_mode(evidence: Evidence) -> Verdicts:
    """Compare the modules' modes. One that may ignore its mode counts only if the run leaves its bands as that changes.

    Counts are compared and not names, because a wrapper around the model changes the names.
    """
    applied = [(record, expected) for record, expected in evidence.paired if not record.skipped]
    for record, expected in applied:
        surplus = len(record.eval_modules) - len(expected.eval_modules)
        # An older baseline lists some of the other modules in `eval_modules`.
        if surplus > 0 or (surplus < 0 and _count_listed(record.other_eval_modules, expected.eval_modules) < -surplus):
            yield _wrong_mode(evidence, record.step, record.eval_modules, expected.eval_modules)
            return
    first = evidence.comparison.first
    # At step 1 any fault coincides with a mode that differs from the start, so the forward pass must differ too.
    if first and first.step in find_mode_changes(evidence) and (first.step > 1 or first.family == LOSS):
        for record, expected in applied:
            in_eval, expected_in_eval = _all_in_eval_mode(record), _all_in_eval_mode(expected)
            if record.step == first.step and len(in_eval) != len(expected_in_eval):
                yield _wrong_mode(evidence, record.step, in_eval, expected_in_eval)
                return


def find_mode_changes(evidence: Evidence) -> list[int]:
    """List the steps at which any module's mode begins to differ from the reference's."""
    steps, last = [], Counter[int]()
    for record, expected in evidence.paired:
        surplus = len(_all_in_eval_mode(record)) - len(_all_in_eval_mode(expected))
        if not record.skipped:
            if surplus not in (0, last[record.optimizer]):
                steps.append(record.step)
            last[record.optimizer] = surplus
    return steps


def _all_in_eval_mode(record: Step) -> list[str]:
    return record.eval_modules + record.other_eval_modules


def _count_listed(names: list[str], listed: list[str]) -> int:
    """Count the names that are in `listed`, but for a wrapper's prefix."""
    suffixes = tuple(f".{x}" for x in listed)
    return sum(f".{name}".endswith(suffixes) for name in names)


def _wrong_mode(evidence: Evidence, step: int, in_eval: list[str], expected_in_eval: list[str]) -> Finding:
    if len(in_eval) > len(expected_in_eval):
        mode, expected_mode, names = "eval", "train", list(Counter(in_eval) - Counter(expected_in_eval))
        remedy = "Call model.train() again after each evaluation."
    else:
        mode, expected_mode, names = "train", "eval", list(Counter(expected_in_eval) - Counter(in_eval))
        remedy = "Call eval() on it after each model.train(), which puts every submodule in train mode."
    seen = (
        f"This step trains with {evidence.module_text(names[0])} in {mode} mode, but the reference has it in "
        f"{expected_mode} mode.{more(len(names) - 1, 'module')}"
    )
    return found("mode", step, names[0], seen, remedy, expected=expected_mode)


def check_buffers(evidence: Evidence) -> Verdicts:
    """Check that running statistics are stored as precisely, and updated as often, as in the reference."""
    yield from _check_buffer_dtypes(evidence)
    yield from _check_recomputed_statistics(evidence)


def _check_buffer_dtypes(evidence: Evidence) -> Verdicts:
    dtypes = evidence.trace.buffers
    # Constant buffers are left out: half precision harms them no more than it harms a weight.
    in_half = [
        name
        for name, dtype in evidence.reference.buffers.items()
        if name_of(dtype) == "fp32" and dtypes.get(name) in HALF_DTYPES and name in evidence.running_statistics
    ]
    if in_half:
        name = in_half[0]
        seen = f"The running statistic {name} is stored in {name_of(dtypes[name])}, so small updates to it round away."
        remedy = "Keep BatchNorm layers in fp32. If this is deliberate, declare `intended: [buffers]`."
        step = next(model.step for model in evidence.trace.models if name in model.buffers)
        yield found("buffers", step, name, seen + more(len(in_half) - 1, "buffer"), remedy, expected="fp32")


def _check_recomputed_statistics(evidence: Evidence) -> Verdicts:
    actual, expected = _find_recomputed_modules(evidence.trace), _find_recomputed_modules(evidence.reference)
    if len(actual) == len(expected):  # counts and not names, because a wrapper around the model changes the names
        return
    twice, once = (actual, expected) if len(actual) > len(expected) else (expected, actual)
    name = next(x for x in twice if x not in once)
    faulty, healthy = ("this run", "the reference") if twice is actual else ("the reference", "this run")
    seen = (
        f"In {faulty}, {evidence.module_text(name)} updates its running statistics a second time when activation "
        f"checkpointing recomputes it.{more(len(twice) - len(once) - 1, 'module')}"
    )
    remedy = (
        f"Update them only once, as {healthy} does: restore them after the recomputation, set the momentum to 0 "
        "during it, or do not checkpoint that module."
    )
    # The second update is a failure only if the statistics are the first signals to leave their bands.
    departures = evidence.comparison.departures
    if any(x.family == BUFFER and x.step <= departures[0].step for x in departures):
        yield found("buffers", twice[name], name, seen, remedy)
    elif not any(signal.family == BUFFER for signal in evidence.comparison.bands):
        yield found("buffers", twice[name], name, seen, remedy, severity="warning")


def _find_recomputed_modules(trace: Trace) -> dict[str, int]:
    """Map each module that updates its statistics again in the backward pass to the first step at which it does."""
    steps: dict[str, int] = {}
    for record in trace.records:
        steps |= {name: record.step for name in record.recomputed if name not in steps}
    return steps
