"""Lints: faults that a run shows by itself, without a comparison with the reference.

There are four: uncleared gradients, a double softmax, epochs that repeat their order, and ranks that draw the same
noise. The reference can have them too. A lint fails a case only if there is a reference that does not have it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convcheck.core.findings import Finding, Located, NotChecked, Shared, Suspect, Verdicts, describe_line, found, more
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import DoubleSoftmax, Draw, Draws, Flaws, Inputs, RepeatedShuffle, Step, Uncleared
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, LOSS
from convcheck.trace.sketches import same_sketch

_LEAST_BATCHES = 2
"""With one batch per epoch, every step trains on all samples, and their order does not matter."""
_BATCH_TOLERANCE = 1e-5
"""The sketches of two equal batches differ only by the order of their sums."""
_LEAST_NOISY_STEPS = 2
"""Numbers that the ranks share at only one step come from set-up, such as a lazy module's initialisation."""
_FIRST_AFFECTED = {"uncleared-gradients": GRADIENT, "double-softmax": LOSS}
"""The signal that each lint changes in the same step in which the lint is found."""


def check_lints(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("uncleared gradients", check="uncleared-gradients")
    yield from evidence.unprobed("double softmax", check="double-softmax")
    yield from evidence.unprobed("noise", check="duplicate-noise")
    lints = collect_lints(evidence.ranks, evidence.probe_reruns)
    if evidence.baseline is None:
        yield from map(Shared, lints)
        return
    in_reference = {cause for event in evidence.reference.probed(Flaws) for cause in event.causes}
    unknown = set(evidence.baseline.unknown_lints)

    # Comparing the batches shows whether the reference repeats its epochs, whichever library shuffles them.
    common_steps = _count_steps_with_same_batches(evidence.trace, evidence.reference)
    if common_steps == len(evidence.trace.steps):
        in_reference.add("repeated-epochs")
    elif restarted := _find_restarted_batches(evidence.trace, evidence.reference, common_steps):
        in_reference.discard("repeated-epochs")
        unknown.discard("repeated-epochs")
        if all(x.cause != "repeated-epochs" for x in lints):  # a recorded shuffle also gives the line
            lints.insert(0, restarted)

    for lint in lints:
        if lint.cause in in_reference:
            yield Shared(lint)
        elif lint.cause in unknown:
            yield Suspect(lint) if _is_first_departure(lint, evidence) else replace(lint, severity="warning")
            reason = "the baseline does not record whether the reference has this fault too; refresh the baseline"
            yield NotChecked(f"{lint.cause} in the reference", reason)
        else:
            yield lint


def collect_lints(ranks: list[Trace], reruns: Sequence[Trace] = ()) -> list[Finding]:
    """Return a run's lints as failures. `reruns` are its eager reruns, which show what torch.compile hides."""
    trace = merged(ranks)
    once_per_run = (_find_repeated_shuffle(trace), _find_duplicate_noise(ranks) or _find_duplicate_noise(reruns))
    return [
        *filter(None, once_per_run),
        *_find_uncleared_gradients(trace),
        *_find_double_softmaxes([event for run in (trace, *reruns) for event in run.probed(DoubleSoftmax)]),
    ]


def _is_first_departure(lint: Finding, evidence: Evidence) -> bool:
    """Whether the run first leaves its bands at the lint's step, and in the signal that the lint changes."""
    departures = evidence.comparison.departures
    if not departures or departures[0].step != lint.step:
        return False
    return any(x.step == lint.step and x.family == _FIRST_AFFECTED.get(lint.cause) for x in departures)


def _at_line(event: Located) -> str:
    return f" at {describe_line(event)}" if event.source else ""


def _find_uncleared_gradients(trace: Trace) -> Iterator[Finding]:
    reported: set[str] = set()
    for event in sorted(trace.probed(Uncleared), key=lambda x: x.step):
        if not reported.isdisjoint(event.tensors):  # one missing zero_grad() shows at every later backward
            continue
        reported.update(event.tensors)
        if event.left_by == "last step":
            origin = "its gradient from the previous step"
            remedy = "Call zero_grad() on this tensor's optimizer or model between steps, including skipped steps."
            if trace.has_manual_updates:
                remedy = "Set `p.grad = None` for each weight `p` between steps, including skipped steps."
        else:
            origin = "a gradient from another optimizer's backward pass"
            remedy = "Call zero_grad() on this tensor's optimizer after the other backward pass, and before its own."
        name, line = event.tensors[0], _at_line(event)
        seen = f"{name} still holds {origin} when backward() adds to it{line}.{more(len(event.tensors) - 1, 'tensor')}"
        yield found("uncleared-gradients", event.step, name, seen, remedy, source=event.source)


def _find_double_softmaxes(events: list[DoubleSoftmax]) -> Iterator[Finding]:
    events = sorted(events, key=lambda x: x.step)
    for function in dict.fromkeys(x.function for x in events):
        of_function = [x for x in events if x.function == function]
        # The probe can trace the line only from the step after it first finds the fault.
        by_line = {x.source: x for x in of_function if x.source}
        for event in by_line.values() or of_function[:1]:
            line = _at_line(event)
            seen = f"The loss function applies its own {function}, but its input already went through one{line}."
            remedy = f"Remove the model's final {function}, and pass the logits to the loss function."
            yield found("double-softmax", of_function[0].step, None, seen, remedy, source=event.source)


def _find_repeated_shuffle(trace: Trace) -> Finding | None:
    """Find a shuffle of the training data that gave the same order twice."""
    for shuffle in trace.probed(RepeatedShuffle):
        epoch = [x for x in trace.steps if shuffle.first_step <= x.step < shuffle.step]
        later = [x for x in trace.steps if x.step >= shuffle.step]
        # A resumed run draws its epoch's order again, in order to skip the samples that it has trained on.
        if len(epoch) < _LEAST_BATCHES or not later or shuffle.step - 1 in trace.resumed_after:
            continue
        coverage = _measure_coverage(epoch, shuffle.size, trace.world)
        # Augmentation changes the batches, so they need not repeat if one Sampler covers the whole epoch.
        if (shuffle.sampler is not None and any(coverage)) or (coverage and _repeats(epoch, later)):
            seen = (
                f"{shuffle.sampler or 'The program'} shuffles {shuffle.size} samples into the same order before step "
                f"{shuffle.step} as before step {shuffle.first_step}, so both epochs have the same batches."
            )
            if shuffle.caller:
                seen += f" The shuffle is called from {shuffle.caller}."
            if shuffle.has_set_epoch:
                remedy = "Call the sampler's set_epoch(epoch) before each epoch."
            else:
                remedy = "Seed the shuffle's generator only once, before the first epoch, or add the epoch to its seed."
            return found("repeated-epochs", shuffle.step, shuffle.sampler, seen, remedy, source=shuffle.source)
    return None


def _measure_coverage(epoch: list[Step], size: int, world: int) -> list[bool]:
    """For each input that could come from a shuffle of `size` samples, return whether the epoch used them all."""
    coverage = []
    for key in epoch[0].data:
        rows = [step.data[key].rows for step in epoch if key in step.data]
        for samples in (size, size * world):  # each rank may shuffle a shard of its own
            # A sampler pads the dataset to a multiple of the ranks, and a loader may drop the last, partial batch.
            if sum(rows) < samples + world and max(rows) < samples:
                coverage.append(sum(rows) > samples - max(rows))
    return coverage


def _count_steps_with_same_batches(trace: Trace, reference: Trace) -> int:
    count = 0
    for step, expected in zip(trace.steps, reference.steps, strict=False):
        keys = step.data.keys() & expected.data.keys()
        if not keys or not all(same_sketch(step.data[key].sketch, expected.data[key].sketch) for key in keys):
            break
        count += 1
    return count


def _find_restarted_batches(trace: Trace, reference: Trace, common_steps: int) -> Finding | None:
    """Detect a run that starts its batches over where the reference goes on to new ones."""
    restarts, reference_restarts = (
        _repeats(x.steps[:common_steps], x.steps[common_steps:]) for x in (trace, reference)
    )
    if trace.resumed_after or not restarts or reference_restarts:
        return None
    seen = (
        f"From this step on, the batches of steps 1 to {common_steps} repeat in the same order. In the reference they "
        "do not."
    )
    remedy = "Reshuffle for each epoch: call the sampler's set_epoch(epoch), and seed its generator only once."
    return found("repeated-epochs", trace.steps[common_steps].step, None, seen, remedy)


def _repeats(epoch: list[Step], later: list[Step]) -> bool:
    """Whether some input or target that varies within the epoch takes the same values again, in the same order."""
    pairs = [(_batch_of(a), _batch_of(b)) for a, b in zip(epoch, later, strict=False)]
    if len(pairs) < _LEAST_BATCHES:
        return False
    first = pairs[0][0]
    varying = (key for key in first if not all(_are_equal(first[key], a.get(key)) for a, _ in pairs))
    return any(all(_are_equal(a.get(key), b.get(key)) for a, b in pairs) for key in varying)


def _batch_of(step: Step) -> dict[str, Inputs]:
    return step.data | step.targets


def _are_equal(a: Inputs | None, b: Inputs | None) -> bool:
    return a is not None and b is not None and a.rows == b.rows and same_sketch(a.sketch, b.sketch, _BATCH_TOLERANCE)


def _find_duplicate_noise(ranks: Sequence[Trace]) -> Finding | None:
    """Find data-parallel ranks that draw the same random numbers for different samples.

    All such draws have one cause, the shared seed, so only the largest is reported.
    """
    for trace, other in itertools.combinations(ranks, 2):
        if trace.data_group == other.data_group:
            continue
        by_step = {x.step: shared for x in trace.probed(Draws) if (shared := _find_shared_draws(x, trace, other))}
        if len(by_step) < _LEAST_NOISY_STEPS:
            continue
        step = min(by_step)
        draw = max(by_step[step], key=lambda x: math.prod(x.shape))
        seen = (
            f"Ranks {trace.rank} and {other.rank} train on different samples, but draw the same random numbers for "
            f"them ({draw.distribution}, shape {draw.shape}){_at_line(draw)}."
            f"{more(len(by_step[step]) - 1, 'draw', 'identical')}"
        )
        remedy = "After building the model, seed each data-parallel rank differently: torch.manual_seed(seed + rank)."
        return found("duplicate-noise", step, f"rank {other.rank}", seen, remedy, source=draw.source)
    return None


def _find_shared_draws(event: Draws, trace: Trace, other: Trace) -> list[Draw]:
    """Return the per-sample draws of one step that the other rank made from the same generator state."""
    record, other_record = (next((x for x in rank.steps if x.step == event.step), None) for rank in (trace, other))
    if record is None or other_record is None:
        return []
    batch_sizes = {inputs.rows for key, inputs in record.data.items() if inputs != other_record.data.get(key)}
    per_sample = [x for x in event.draws if _is_per_sample(x, batch_sizes, max(record.backwards, 1))]
    # A line that also draws other shapes is probably looping over weights, whose rows may equal the batch size.
    over_weights = {(x.source, x.caller) for x in event.draws if x not in per_sample}
    of_other = [
        (x.distribution, x.shape, x.state) for y in other.probed(Draws) if y.step == event.step for x in y.draws
    ]
    return [
        x
        for x in per_sample
        if (x.distribution, x.shape, x.state) in of_other
        and (x.source, x.caller) not in over_weights
        and not _covers_global_batch(x, event.inputs, trace.world)
    ]


def _is_per_sample(draw: Draw, batch_sizes: set[int], backwards: int) -> bool:
    """Whether the draw is for this rank's own batch. A draw for the global batch is larger, and is split afterwards."""
    if draw.distribution == "integer" and not draw.is_input:  # these may be indices into each rank's own shard
        return False
    if draw.in_dataset:
        return draw.count in batch_sizes
    return draw.shape[0] * backwards in batch_sizes and draw.count % backwards == 0


def _covers_global_batch(draw: Draw, input_shapes: list[list[int]], world: int) -> bool:
    """Whether the draw is for the global batch of a model whose batch dimension is not the first."""
    return draw.shape not in input_shapes and any(
        draw.shape[:dim] == shape[:dim] and draw.shape[dim] == shape[dim] * world
        for shape in input_shapes
        for dim in range(1, min(len(shape), len(draw.shape)))
    )
