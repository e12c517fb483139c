"""Faults that need no reference to be seen. They fail a case that alone has them, and warn where the reference does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from convcheck.core.findings import Finding, NotChecked, Suspect, Verdicts, found, more
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Inputs, Step
from convcheck.trace.flaw_events import DoubleSoftmax, Draw, Draws, Flaws, RepeatedShuffle, Uncleared
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import GRADIENT, LOSS
from convcheck.trace.sketches import same_sketch

_FEWEST_BATCHES = 2
"""In an epoch. With one, every step has all samples, and their order changes nothing."""
_SAME_BATCH = 1e-5
"""Of a batch's norm. The same values differ only by the order of their sums."""
_SET_EPOCH = "Call the sampler's set_epoch(epoch) before each epoch."
_SEED_ONCE = "Seed the shuffle's generator once, before the first epoch, or add the epoch to its seed."


def repeated_shuffle(trace: Trace) -> Finding | None:
    """A shuffle that repeats is a fault only if it is the one that orders the training data."""
    for shuffle in trace.probed(RepeatedShuffle):
        epoch = [x for x in trace.steps if shuffle.first_step <= x.step < shuffle.step]
        again = [x for x in trace.steps if x.step >= shuffle.step]
        # A resume draws its epoch's order again, to skip what has been trained on.
        if len(epoch) < _FEWEST_BATCHES or not again or shuffle.step - 1 in trace.resumed_after:
            continue
        shares = _shares(epoch, shuffle.size, trace.world)
        # Augmentation changes the batches, and so does new data. A sampler is named only if its data set is the same.
        is_whole_pass = shuffle.sampler is not None and "all" in shares
        if is_whole_pass or (shares and _repeats(epoch, again)):
            drawer = f"{shuffle.sampler} draws" if shuffle.sampler else "The program draws"
            seen = (
                f"{drawer} the same order of {shuffle.size} samples for step {shuffle.step} as for step "
                f"{shuffle.first_step}, so one epoch repeats another's batches."
            )
            if shuffle.caller:
                seen += f" It is called from {shuffle.caller}."
            remedy = _SET_EPOCH if shuffle.has_set_epoch else _SEED_ONCE
            return found("repeated-epochs", shuffle.step, shuffle.sampler, seen, remedy, source=shuffle.source)
    return None


def _shares(epoch: list[Step], size: int, world: int) -> set[str]:
    """Whether the steps trained on "all" of so many samples, or on "some". Empty if they trained on more."""
    shares = set()
    for key in epoch[0].data:
        rows = [step.data[key].rows for step in epoch if key in step.data]
        for samples in (size, size * world):  # each rank may shuffle a shard of its own
            # A sampler pads the data set to a multiple of the ranks, and a loader may drop a last, partial batch.
            if sum(rows) < samples + world and max(rows) < samples:
                shares.add("all" if sum(rows) > samples - max(rows) else "some")
    return shares


def _batch(step: Step) -> dict[str, Inputs]:
    return step.data | {f"target {key}": inputs for key, inputs in step.targets.items()}


def _same(a: Step, b: Step, key: str) -> bool:
    ours, theirs = _batch(a).get(key), _batch(b).get(key)
    if ours is None or theirs is None:
        return False
    return ours.rows == theirs.rows and same_sketch(ours.sketch, theirs.sketch, _SAME_BATCH)


def _repeats(epoch: list[Step], again: list[Step]) -> bool:
    """Whether an input that changes from step to step takes the same values again, in the same order."""
    pairs = list(zip(epoch, again, strict=False))
    return len(pairs) >= _FEWEST_BATCHES and any(
        all(_same(a, b, key) for a, b in pairs) and not all(_same(epoch[0], a, key) for a, _ in pairs)
        for key in _batch(epoch[0])
    )


def steps_in_common(trace: Trace, reference: Trace) -> int:
    """How many steps, from the first, were seen to train on the reference's batches."""
    count = 0
    for ours, theirs in zip(trace.steps, reference.steps, strict=False):
        keys = ours.data.keys() & theirs.data.keys()
        if not keys or not all(same_sketch(ours.data[key].sketch, theirs.data[key].sketch) for key in keys):
            break
        count += 1
    return count


def repeats_unlike(trace: Trace, reference: Trace) -> Finding | None:
    """For any shuffler, numpy's too: the run starts its batches over at the step where it parts from the reference."""
    steps = steps_in_common(trace, reference)
    if trace.resumed_after or not _repeats(trace.steps[:steps], trace.steps[steps:]):
        return None
    if _repeats(reference.steps[:steps], reference.steps[steps:]):
        return None
    seen = f"From this step on, the batches of steps 1 to {steps} come again in the same order. The reference's do not."
    remedy = "Shuffle anew for each epoch: call a sampler's set_epoch(epoch), and seed its generator only once."
    return found("repeated-epochs", trace.steps[steps].step, None, seen, remedy)


_FEWEST_STEPS = 2
"""What is drawn alike at only one step is set-up, such as a lazy module's weights."""
_REMEDY = "Once the model is built, seed each data-parallel rank differently, as with torch.manual_seed(seed + rank)."


def duplicate_noise(ranks: list[Trace]) -> Finding | None:
    for ours, theirs in itertools.combinations(ranks, 2):
        if ours.data_group == theirs.data_group:
            continue
        by_step = {x.step: shared for x in ours.probed(Draws) if (shared := _shared(x, ours, theirs))}
        if len(by_step) < _FEWEST_STEPS:
            continue
        step = min(by_step)
        draw = max(by_step[step], key=lambda x: math.prod(x.shape))
        seen = (
            f"Ranks {ours.rank} and {theirs.rank} train on different samples, and draw the same {draw.distribution} "
            f"numbers for them, of shape {draw.shape}"
        )
        seen += f", at {draw.source}" if draw.source else ""
        seen += f", called from {draw.caller}." if draw.caller else "."
        seen += more(len(by_step[step]) - 1, "draw", "shared")
        return found("duplicate-noise", step, f"rank {theirs.rank}", seen, _REMEDY, source=draw.source)
    return None


def _shared(drawn: Draws, ours: Trace, theirs: Trace) -> list[Draw]:
    records = [next((x for x in trace.steps if x.step == drawn.step), None) for trace in (ours, theirs)]
    if records[0] is None or records[1] is None:
        return []
    own = _own_rows(records[0], records[1])
    others = {_identity(x) for each in theirs.probed(Draws) if each.step == drawn.step for x in each.draws}
    backwards = max(records[0].backwards, 1)
    per_sample = [x for x in drawn.draws if _is_per_sample(x, own, backwards)]
    # A line that draws in other shapes too goes over weights, one of which may have as many rows as the batch.
    other_lines = {(x.source, x.caller) for x in drawn.draws if x not in per_sample}
    return [
        x
        for x in per_sample
        if _identity(x) in others
        and (x.source, x.caller) not in other_lines
        and not _is_split(x, drawn.inputs, ours.world)
    ]


def _identity(draw: Draw) -> tuple[object, ...]:
    return draw.distribution, tuple(draw.shape), draw.state


def _own_rows(ours: Step, theirs: Step) -> set[int]:
    """The rows of the inputs that differ between the two ranks."""
    return {inputs.rows for key, inputs in ours.data.items() if inputs != theirs.data.get(key)}


def _is_per_sample(draw: Draw, rows: set[int], backwards: int) -> bool:
    """Whether it is drawn for this rank's batch. A draw for the global batch is larger, and is then split."""
    if draw.distribution == "integer" and not draw.is_input:  # it may be indices, each rank's into its own shard
        return False
    if draw.in_dataset:
        return draw.count in rows
    return draw.shape[0] * backwards in rows and draw.count % backwards == 0


def _is_split(draw: Draw, inputs: list[list[int]], world: int) -> bool:
    """Whether it is for the global batch of a model whose batch is not its first dimension."""
    return any(
        draw.shape[:at] == shape[:at] and draw.shape[at] == shape[at] * world and draw.shape not in inputs
        for shape in inputs
        for at in range(1, min(len(shape), len(draw.shape)))
    )


def collect_lints(ranks: list[Trace], reruns: Sequence[Trace] = ()) -> list[Finding]:
    """At most one failure for each cause. `reruns` are eager ones, which show what was compiled."""
    trace = merged(ranks)
    doubled = [x for each in (trace, *reruns) for x in each.probed(DoubleSoftmax)]
    findings = (
        repeated_shuffle(trace),
        duplicate_noise(ranks) or duplicate_noise(list(reruns)),
        _uncleared(trace.probed(Uncleared)),
        _double_softmax(doubled),
    )
    return [finding for finding in findings if finding]


def _uncleared(events: list[Uncleared]) -> Finding | None:
    if not events:
        return None
    first = min(events, key=lambda x: x.step)
    name = first.tensors[0]
    if first.left_by == "last step":
        seen = f"{name} still holds the gradient of its last step, and backward adds to it"
        remedy = "Call zero_grad() between steps, skipped ones too, on the model or the optimizer that has this tensor."
    else:
        seen = f"{name} still holds a gradient from before another optimizer's step, and backward adds to it"
        remedy = "Call its optimizer's zero_grad() after the other's backward, and before its own."
    seen += _place(first.source, first.caller) + more(len(first.tensors) - 1, "tensor")
    return found("uncleared-gradients", first.step, name, seen, remedy, source=first.source)


def _double_softmax(events: list[DoubleSoftmax]) -> Finding | None:
    if not events:
        return None
    first = min(events, key=lambda x: x.step)
    placed = next((x for x in events if x.source and x.function == first.function), first)
    seen = f"The loss applies a {first.function} to probabilities, which come from another {first.function}"
    seen += _place(placed.source, placed.caller)
    remedy = f"Give the loss the logits: remove the first {first.function}."
    return found("double-softmax", first.step, None, seen, remedy, source=placed.source)


def _place(source: str | None, caller: str | None) -> str:
    if source is None:
        return "."
    return f" at {source}, called from {caller}." if caller else f" at {source}."


_SHARED = "The reference has this fault too, so the baseline holds it. Mend both, then refresh the baseline."
_UNKNOWN = "the baseline does not say whether the reference has it too; refresh it"
_FIRST_SIGN = {"uncleared-gradients": GRADIENT, "double-softmax": LOSS}
"""What each changes at the very step at which it is seen."""


def check_lints(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("uncleared gradients", check="uncleared-gradients")
    yield from evidence.unprobed("double softmax", check="double-softmax")
    yield from evidence.unprobed("noise", check="duplicate-noise")
    flaws = collect_lints(evidence.ranks, evidence.probe_reruns)
    if repeated := repeats_unlike(evidence.trace, evidence.reference):
        # A shuffle that was seen to repeat says more.
        yield next((x for x in flaws if x.cause == repeated.cause), repeated)
        flaws = [x for x in flaws if x.cause != repeated.cause]
    for flaw in flaws:
        is_shared = _is_in_reference(flaw.cause, evidence)
        if is_shared is None:
            yield Suspect(flaw) if _parts_there(flaw, evidence) else replace(flaw, severity="warning")
            yield NotChecked(f"{flaw.cause} in the reference", _UNKNOWN)
        elif is_shared:
            yield replace(flaw, severity="warning").with_remarks(_SHARED)
        else:
            yield flaw


def _is_in_reference(cause: str, evidence: Evidence) -> bool | None:
    if cause == "repeated-epochs" and steps_in_common(evidence.trace, evidence.reference) == len(evidence.trace.steps):
        return True  # however the reference comes by its order
    if recorded := evidence.reference.probed(Flaws):
        return cause in recorded[0].causes
    if cause == "duplicate-noise" and evidence.reference.world == 1:
        return False
    return None


def _parts_there(flaw: Finding, evidence: Evidence) -> bool:
    """Whether the run first leaves its bands at the step where the fault first acts, and in what that changes."""
    departures = evidence.comparison.departures
    if not departures or departures[0].step != flaw.step:
        return False
    return any(x.step == flaw.step and x.family == _FIRST_SIGN.get(flaw.cause) for x in departures)
