"""An optimizer keeps its state, and steps once for each backward, if the reference's does."""

from __future__ import annotations

from convcheck.core.findings import Finding, Suspect, Verdicts, found, some
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import OptimizerState, Step
from convcheck.trace.reader import Trace

_COUNTER = "step"
"""The key under which torch's optimizers, and most others, count their updates."""
_KEEP_STATE = "Keep one optimizer for the whole run. After a checkpoint or a rebuild, load its state_dict too."


def check(evidence: Evidence) -> Verdicts:
    classes = {(x.optimizer, x.optimizer_class) for x in evidence.reference.models}
    for optimizer in dict.fromkeys(x.optimizer for x in evidence.trace.models):
        second = _second_step(evidence.trace, optimizer)
        if second and not _second_step(evidence.reference, optimizer):
            seen = "The optimizer steps twice for one backward, and the reference's once."
            remedy = "Call step once: scaler.step(optimizer) calls it already, and so do most frameworks."
            finding = found("update-scale", second.step, None, seen, remedy, expected="one step")
            yield finding.at_call("The second call is", second.calls.get("step"))
        # Another class may keep its state under other keys, or in an optimizer that it wraps.
        if all((optimizer, x.optimizer_class) in classes for x in evidence.trace.models if x.optimizer == optimizer):
            yield from _lost_state(evidence, optimizer)


def _second_step(trace: Trace, optimizer: int) -> Step | None:
    """A program whose backward is never seen, as with autograd.grad, has none."""
    backwards, followed_backward = 0, False
    for record in trace.records:
        backwards += record.backwards
        if record.optimizer == optimizer:
            if followed_backward and not backwards and not record.skipped:
                return record
            backwards, followed_backward = 0, bool(backwards) and not record.skipped
    return None


def _lost_state(evidence: Evidence, optimizer: int) -> Verdicts:
    def states(trace: Trace) -> list[tuple[Step, OptimizerState]]:
        return [(x, x.state) for x in trace.records if x.optimizer == optimizer and not x.skipped and x.state]

    ours, theirs = states(evidence.trace), states(evidence.reference)
    at_step = {record.step: at for at, (record, _) in reversed(list(enumerate(theirs)))}
    for count, (record, state) in enumerate(ours[: len(theirs)]):
        # A reference may reset its state on purpose: by the step, or by the count of updates.
        places = {count, at_step.get(record.step, count)}
        if any(at and _has_shrunk(theirs[at - 1][1], theirs[at][1]) for at in places):
            continue
        before = ours[count - 1][1] if count else None
        if all(theirs[at][1].tensors for at in places) and (loss := _loss(record, before, state, theirs[count][1])):
            rebuilt = (
                x for x in evidence.trace.models if x.rebuilt and (x.optimizer, x.step) == (optimizer, record.step)
            )
            built = next((x.built for x in rebuilt), None)
            yield loss.at_call("A new optimizer was built", built) if isinstance(loss, Finding) else loss
            return


def _has_shrunk(before: OptimizerState, now: OptimizerState) -> bool:
    return now.tensors < before.tensors or _count(now) < _count(before)


def _count(state: OptimizerState) -> float:
    return state.sizes.get(_COUNTER, 0.0)


def _loss(
    record: Step, before: OptimizerState | None, now: OptimizerState, expected: OptimizerState
) -> Finding | Suspect | None:
    def lost(seen: str, step: int = record.step) -> Finding:
        return found("resume", step, None, seen, _KEEP_STATE)

    filled = [key for key, size in expected.sizes.items() if size]
    named = f" ({some(filled)})" if filled else ""
    if not now.tensors and filled:
        how = "has lost its state" if before else "starts with no state"
        return lost(f"The optimizer {how}{named}. The reference's has it for {expected.tensors} tensors.")
    if before and now.tensors < before.tensors:
        return lost(f"The optimizer has lost its state{named} for {before.tensors - now.tensors} tensors.")
    if before and _count(now) < _count(before):
        # A count that is above zero again began that many updates ago.
        seen = f"The optimizer's state was reset: its `step` goes from {_count(before):g} back to {_count(now):g}."
        return lost(seen, record.step - 1 if _count(now) == 1 else record.step)
    emptied = [key for key in filled if now.sizes.get(key) == 0 and (before is None or before.sizes.get(key))]
    if emptied:  # in the one tensor that is looked at, that may also be an underflow
        seen = f"The optimizer's {some(emptied)} is zero in its smallest tensor, and the reference's is not."
        return Suspect(lost(seen), warn=False)
    return None
