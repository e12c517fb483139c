"""Whether a run's epochs repeat although it shuffles."""

from __future__ import annotations

from convcheck.core.findings import Finding, found
from convcheck.judge.facts.sketches import same_sketch
from convcheck.trace.events import Inputs, Step
from convcheck.trace.flaw_events import RepeatedShuffle
from convcheck.trace.reader import Trace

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
