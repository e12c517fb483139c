"""Rewrites a case's trace to match the reference's conventions, so that checks do not report harmless differences.

The case may name its tensors differently, step its optimizers in another order, evaluate on other samples, call
backward() on a multiple of the loss, multiply its gradients by the learning rate in place, or divide by the loss scale
only as it updates the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from convcheck.baseline.model import Baseline
from convcheck.core.formats import MIN_LOSS_SCALE
from convcheck.trace.events import PER_TENSOR, HeldOut, Masters, ProbeEvent, Step
from convcheck.trace.flow_events import Flow
from convcheck.trace.held_out import held_out, same_samples
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import PersistentDtypes
from convcheck.trace.signals import GRADIENT, LOSS, UNCLIPPED, UPDATE, Signal, signals_of
from convcheck.trace.sketches import same_sketch

Value = TypeVar("Value")
_UNIT_TOLERANCE = 1.5
"""Two losses within this factor have the same unit, since the smallest change of unit is a factor of 2."""
_GRADIENT_TOLERANCE = 0.05
"""Rounding alone may change the logarithm of the first gradient's norm by this much."""


def aligned(ranks: list[Trace], baseline: Baseline) -> list[Trace]:
    ranks = with_reference_names(ranks, baseline)
    if order := _match_optimizers(ranks[0], baseline.reference):
        ranks = [_reorder_optimizers(trace, order) for trace in ranks]
    ranks = _normalise_loss(_drop_incomparable_held_out(ranks, baseline.reference), baseline)
    return _normalise_gradients(ranks, baseline)


def with_reference_names(ranks: list[Trace], baseline: Baseline) -> list[Trace]:
    names = _match_tensor_names(merged([replace(trace, records=[]) for trace in ranks]), baseline.reference)
    return [_rename_tensors(trace, names) for trace in ranks] if names else ranks


def _drop_incomparable_held_out(ranks: list[Trace], reference: Trace) -> list[Trace]:
    """Drop held-out losses computed on different samples from the reference's, since they differ without a fault."""
    expected = held_out([reference])
    other = {key for key, x in held_out(ranks).items() if key in expected and not same_samples(x, expected[key])}
    if not other:
        return ranks

    def is_kept(probe: ProbeEvent) -> bool:
        return not isinstance(probe, HeldOut) or (probe.name, probe.step) not in other

    return [replace(trace, probes=list(filter(is_kept, trace.probes))) for trace in ranks]


def _match_optimizers(trace: Trace, reference: Trace) -> dict[int, int]:
    """Map the case's optimizer indices to the reference's, if the optimizers first step in a different order."""
    expected = {name: index for name, (index, tensor) in reference.tensors.items() if tensor.group is not None}
    pairs = {
        (index, expected[name])
        for name, (index, x) in trace.tensors.items()
        if x.group is not None and name in expected
    }
    order = dict(pairs)
    is_permutation = len(order) == len(pairs) and sorted(order) == sorted(order.values())
    return order if is_permutation and any(actual != other for actual, other in pairs) else {}


def _reorder_optimizers(trace: Trace, order: dict[int, int]) -> Trace:
    # The loss and the data stay with whichever optimizer steps first. Only an optimizer's own fields move.
    own = ("skipped", "groups", "estimates", "state", "digests", *PER_TENSOR)
    sources = {(order.get(x.optimizer, x.optimizer), x.step): x for x in trace.records}
    records = [
        replace(x, **{key: getattr(sources.get((x.optimizer, x.step), x), key) for key in own}) for x in trace.records
    ]
    models = [replace(x, optimizer=order.get(x.optimizer, x.optimizer)) for x in trace.models]
    return replace(trace, records=records, models=sorted(models, key=lambda x: (x.step, x.optimizer)))


def _match_tensor_names(trace: Trace, reference: Trace) -> dict[str, str]:
    """Map the case's tensor names to the reference's. A wrapper changes names, but not shapes or initial values."""
    actual, expected = trace.tensors, reference.tensors
    unmatched = [name for name in expected if name not in actual]
    names, guessed = {}, set[str]()
    for name in (name for name in actual if name not in expected):
        tensor = actual[name][1]
        same_shape = (x for x in unmatched if expected[x][1].shape == tensor.shape)
        if matches := [x for x in same_shape if same_sketch(tensor.start, expected[x][1].start)]:
            names[name] = matches[0]
            unmatched.remove(matches[0])
            guessed.update(matches if matches[1:] else ())
    # Tensors that start alike, as biases of zero do, are matched by their order. Fusing some of them breaks that order.
    names = {name: match for name, match in names.items() if match not in guessed or guessed.isdisjoint(unmatched)}
    if names and len(trace.buffers) == len(reference.buffers):
        new = [name for name in trace.buffers if name not in reference.buffers]
        names.update(zip(new, (name for name in reference.buffers if name not in trace.buffers), strict=True))
    return names


def _match_module_names(tensor_names: dict[str, str]) -> dict[str, str]:
    """Map the names of the modules that hold the matched tensors, and of the modules around those."""
    return {
        name.rsplit(".", levels)[0]: other.rsplit(".", levels)[0]
        for name, other in tensor_names.items()
        for levels in range(1, min(name.count("."), other.count(".")) + 1)
    }


def _rename_tensors(trace: Trace, names: dict[str, str]) -> Trace:
    def keys(table: dict[str, Value]) -> dict[str, Value]:
        return {names.get(name, name): value for name, value in table.items()}

    def renamed(x: Step) -> Step:
        tables: dict[str, Any] = {part: keys(getattr(x, part)) for part in (*PER_TENSOR, "buffers")}
        return replace(x, **tables)

    def renamed_probe(x: ProbeEvent) -> ProbeEvent:
        if isinstance(x, Masters):
            return replace(x, apart=keys(x.apart))
        if isinstance(x, Flow):
            known = _match_module_names(names) | names
            return replace(x, landmarks=[replace(y, name=known.get(y.name, y.name)) for y in x.landmarks])
        return replace(x, constants=keys(x.constants)) if isinstance(x, PersistentDtypes) else x

    return replace(
        trace,
        probes=[renamed_probe(x) for x in trace.probes],
        models=[replace(x, tensors=keys(x.tensors), buffers=keys(x.buffers)) for x in trace.models],
        records=[renamed(x) for x in trace.records],
    )


def _normalise_gradients(ranks: list[Trace], baseline: Baseline) -> list[Trace]:
    """Convert the gradients to the reference's unit, if a hand-written update in either run uses another.

    An update may multiply them in place by the learning rate, as in `p -= p.grad.mul_(lr)`, which must be converted,
    or by the inverse of a loss scale, which must not. It may also leave them scaled, as in `p -= lr * p.grad / scale`.
    So the choice is whichever conversion fits the reference best. Updates are compared as they are.
    """
    first = next(iter(ranks[0].applied), None)
    if first is None or GRADIENT not in baseline.signals:
        return ranks
    factors = {x.step: x.gradient_factor or 1.0 for x in baseline.reference.steps}

    def undo_factor(record: Step) -> float:
        return factors.get(record.step, 1.0) / (record.gradient_factor or 1.0)

    def undo_scale(record: Step) -> float:
        return 1 / relative_scale(record, baseline.reference)

    conversions: list[Callable[[Step], float]] = [undo_factor] if undo_factor(first) != 1 else []
    if ranks[0].has_manual_updates and _unscales_in_update(merged(ranks).applied[0], baseline):
        conversions += [undo_scale, lambda record: undo_factor(record) * undo_scale(record)]
    if not conversions:
        return ranks
    size, expected = math.hypot(*merged(ranks).applied[0].gradients.values()), baseline.signals[GRADIENT][0]
    if not (size > 0 and expected > 0):
        return ranks

    def misfit(factor: float) -> float:
        # A factor with the other sign comes from `p += p.grad.mul_(-lr)`, and may leave the norm as it is.
        return abs(math.log(size * abs(factor) / expected)) + math.copysign(_GRADIENT_TOLERANCE, factor)

    best = min(conversions, key=lambda conversion: misfit(conversion(first)))
    if misfit(best(first)) >= abs(math.log(size / expected)):
        return ranks
    return [replace(trace, records=[_multiply_gradients(x, best(x)) for x in trace.records]) for trace in ranks]


def relative_scale(record: Step, reference: Trace) -> float:
    """Return a step's loss scale, divided by that of the reference if it has one."""
    return (record.scale or 1.0) / next((x.scale or 1.0 for x in reference.steps if x.step == record.step), 1.0)


def _unscales_in_update(first: Step, baseline: Baseline) -> bool:
    """Whether the step has a loss scale, and its update is nearer to the reference's than to a scaled one."""
    scale = relative_scale(first, baseline.reference)
    if scale <= 1 or UPDATE not in baseline.signals:
        return False
    return bool(math.hypot(*first.updates.values()) < math.sqrt(scale) * baseline.signals[UPDATE][0])


def _multiply_gradients(record: Step, factor: float) -> Step:
    sign = math.copysign(1, factor)
    return replace(
        record,
        gradients={name: norm * abs(factor) for name, norm in record.gradients.items()},
        gradient_directions={name: [sign * x for x in row] for name, row in record.gradient_directions.items()},
    )


def _normalise_loss(ranks: list[Trace], baseline: Baseline) -> list[Trace]:
    """Divide out a constant factor on the loss, if the program divides its gradients by it afterwards.

    That happens with a hand-written loss scaler that does not report itself, and when micro-batches are averaged after
    the backward passes.
    """
    signals, first = signals_of(ranks, baseline.steps), next(iter(ranks[0].applied), None)
    if first is None or first.scale is not None or any(LOSS not in x for x in (signals, baseline.signals)):
        return ranks

    def ratio(name: Signal) -> float:
        expected = baseline.signals[name][0]
        return float(signals[name][first.step - 1] / expected) if expected else math.nan

    def near(a: float, b: float) -> bool:
        return 1 / _UNIT_TOLERANCE < a / b < _UNIT_TOLERANCE

    if near(ratio(LOSS), 1) or (baseline.noise and abs(ratio(LOSS) - 1) < baseline.noise.loss_margin):
        return ranks
    own_factor = baseline.reference.records[0].loss_factor or 1.0
    for known in (own_factor, 1.0):
        if (
            first.loss_factor
            and first.loss_factor / known > MIN_LOSS_SCALE
            and near(ratio(LOSS), first.loss_factor / known)
        ):
            return [_record_as_loss_scale(trace, known) for trace in ranks]
    gradient = UNCLIPPED if UNCLIPPED in signals and UNCLIPPED in baseline.signals else GRADIENT  # clips hide a factor
    for unit in (first.backwards, 1 / max(baseline.reference.records[0].backwards, 1)):
        if unit and near(ratio(LOSS), unit) and near(ratio(gradient), 1):
            return [_divide_loss(trace, unit) for trace in ranks]
    return ranks


def _record_as_loss_scale(trace: Trace, known: float) -> Trace:
    records = []
    for record in trace.records:
        if record.loss is not None and record.loss_factor:
            scale = record.loss_factor / known
            record = replace(record, scale=scale, loss=record.loss / scale)
        records.append(record)
    return replace(trace, records=records)


def _divide_loss(trace: Trace, unit: float) -> Trace:
    records = [x if x.loss is None else replace(x, loss=x.loss / unit) for x in trace.records]
    return replace(trace, records=records)
