"""Finds the source lines and the stored tensors that lose precision needlessly.

The shadow step runs each half-precision operator again in fp32 (docs/verdicts.md). It records a `Deviation` where a
value differs from its fp32 shadow, and a `LostChange` where a change to a persistent tensor is too small to move it.
One fault leaves many such records, so they are grouped by fault, and each fault becomes one finding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from typing import TypeVar

from convcheck.core.findings import (
    Finding,
    NotChecked,
    Shared,
    Suspect,
    Verdicts,
    describe_line,
    found,
    more,
    percent,
    some,
)
from convcheck.core.formats import FORMATS, HALF_DTYPES, name_of
from convcheck.judge.checks.attribution import describe_account, is_dwarfed, phase_of
from convcheck.judge.checks.cuda_autocast import describe_cuda_autocast
from convcheck.judge.checks.first_departure import Phase, causes_beyond
from convcheck.judge.checks.model import STALE, find_other_starting_weights, is_before_any_update
from convcheck.judge.checks.places import (
    CAST,
    describe_operator,
    describe_place,
    describe_scope,
    group_by_fault,
)
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Masters
from convcheck.trace.run_plan import SHADOW_ROUNDOFFS
from convcheck.trace.shadow_events import Deviation, LostChange, PersistentDtypes, Shadowed, StoredDtype

Record = TypeVar("Record", Deviation, LostChange)

LARGE_ERROR = 0.1
"""A value with this relative error has one correct digit left, in any format."""
_LARGE_FORWARD_ERROR = 0.02
"""A forward error this large changes the model's function. It is 40 fp16 roundoffs; healthy models stay within 3."""
_NOTABLE_ERROR = 0.03
"""The warning threshold for noise in the backward pass, which training averages out, and for evaluation."""
_NOTABLE_FLIPS, _MANY_FLIPS = 0.05, 0.25
"""The shares of flipped choices that warn and that fail. A router's softmax in bf16 flips a few in a hundred."""
_COARSE_SAMPLE = 0.3
"""Rounding that causes this error adds a tenth to a sample's variance. With less, it is just another sample."""
_DILUTED_ROUNDOFFS = 1.5
"""A magnified error that later shrinks below this many roundoffs is indistinguishable from ordinary rounding."""
_NOTABLE_LOST_SHARE = 0.05
"""The share of a change that may round away without a warning. Some elements of any change are tiny."""
_LARGE_LOST_SHARE = 0.5
"""A tensor that loses more than this share of its changes hardly trains, which fails the case."""
OVER_REFERENCE = 2
"""A fault counts as shared if the case loses at most this many times what the reference loses in the same place."""
MEASURED_IN_EAGER_MODE = "This was measured without torch.compile, which may keep these values in fp32."
_ACCUMULATORS = ("add_", "addmm_", "baddbmm_", "addcmul_", "index_add", "scatter_add", "cumsum")
_LOST_UPDATE_REMEDIES = {
    "weights": "Keep the weights in fp32 and use autocast, or keep fp32 master weights, or use stochastic rounding.",
    "state": "Keep the optimizer's state in fp32.",
    "other": "Keep that tensor in fp32, and cast it only where it is used.",
}


class _Harm(IntEnum):
    FAILURE = 0
    WARNING = 1
    SLIGHT = 2
    """Reported only if the run leaves its bands, and the error accounts for that."""


def check_precision_loss(evidence: Evidence) -> Verdicts:
    """Find the lines whose half-precision result is farther from fp32's than ordinary rounding explains."""
    yield from evidence.unprobed("shadow", check="precision-loss")
    if raised := sorted({name for x in evidence.probed(Shadowed) for name in x.raised}):
        yield NotChecked(f"precision-loss in {some(raised, 3)}", "the operator raised an error when it was run in fp32")
    unexplained = [x for x in _sorted_deviations(evidence) if not x.is_explained]
    for verdict in _judge_beside_reference(unexplained, _judge_deviations, evidence):
        if isinstance(verdict, Finding) and verdict.severity == "failure" and evidence.trace.is_meant_to_compile:
            yield Suspect(verdict.with_remarks(MEASURED_IN_EAGER_MODE))
        else:
            yield verdict


def _sorted_deviations(evidence: Evidence) -> list[Deviation]:
    """Return the deviations with the largest first. Those that ordinary rounding explains come last."""
    return sorted(evidence.probed(Deviation), key=lambda x: (x.is_explained, -x.error))


def _judge_deviations(deviations: list[Deviation], evidence: Evidence) -> Iterator[Finding | Suspect]:
    # An inf or NaN in training has its own checks, in nonfinite.py.
    overflows = [x for x in deviations if math.isinf(x.error) and x.phase == "evaluation"]
    for fault in group_by_fault(overflows, _blamed_lines):
        yield _overflow_finding(fault[0], evidence)

    finite = [x for x in deviations if math.isfinite(x.error)]
    last_step = max((x.step for x in evidence.probed(Shadowed)), default=0)
    notable = [x for x in finite if _rate_deviation(x) is not _Harm.SLIGHT and not _has_passed(x, last_step)]
    faults = _group_deviations(notable)
    for fault in faults:
        harm, worst_harm = _rate_deviation(fault[0]), _rate_deviation(faults[0][0])
        worst = [x for x in fault if _rate_deviation(x) is harm]
        finding = _precision_finding(worst, evidence)
        if harm is _Harm.WARNING and all(is_dwarfed(x, evidence) for x in worst):
            yield replace(finding, severity="warning")
        else:
            phase = min((phase_of(x) for x in worst if x.phase != "evaluation"), default=None)
            yield _as_verdict(finding, harm, worst_harm, phase, evidence)
    if not any(_rate_deviation(x) is _Harm.FAILURE for x in notable):
        yield from _blame_slight_error([x for x in finite if x not in notable], evidence)


def _has_passed(deviation: Deviation, last_step: int) -> bool:
    """A new model's scores are nearly tied, so flips count only if the last shadowed step still has them."""
    return deviation.sink == "choice" and deviation.step < last_step and deviation.unrounded_use is None


def _blame_slight_error(deviations: list[Deviation], evidence: Evidence) -> Iterator[Suspect]:
    """Name a line that is no finding by itself, if its error accounts for the run's departure from its bands."""
    for deviation in sorted(deviations, key=lambda x: (x.sink != "gradient", x.step)):
        if deviation.sink == "choice" and deviation.error <= _NOTABLE_FLIPS:
            continue
        if account := describe_account(deviation, evidence, _is_beyond_rounding(deviation)):
            finding = _precision_finding([deviation], evidence, account)
            phase = None if deviation.phase == "evaluation" else phase_of(deviation)
            yield replace(_suspect(finding, phase, evidence), warn=False)
            return


def _group_deviations(deviations: list[Deviation]) -> list[list[Deviation]]:
    def priority(x: Deviation) -> tuple[int, ...]:
        # An error in the forward pass is the easiest to read, and it also reaches backward and evaluation.
        return _rate_deviation(x), x.phase != "forward", x.sink != "integer", x.magnified is None, x.step

    faults: list[list[Deviation]] = []
    for group in group_by_fault(sorted(deviations, key=priority), _blamed_lines):
        # If no operator magnified the error, most of it was already in the line's inputs, from an earlier fault.
        if faults and group[0].magnified is None and group[0].sink not in ("integer", "choice"):
            faults[0] += group
        else:
            faults.append(group)
    return faults


def _blamed_lines(deviation: Deviation) -> set[object]:
    """Deviations share a fault if the same line rounded them, or if the same line magnified them."""
    places = {"rounded": deviation.rounded, "magnified": deviation.magnified}
    return {(role, place.source) for role, place in places.items() if place}


def _is_beyond_rounding(deviation: Deviation) -> bool:
    roundoffs = deviation.error / FORMATS[name_of(deviation.dtype)].roundoff
    return roundoffs > (_DILUTED_ROUNDOFFS if deviation.magnified else SHADOW_ROUNDOFFS)


def _rate_deviation(deviation: Deviation) -> _Harm:
    sink, error = deviation.sink, deviation.error
    if sink == "integer":
        return _Harm.FAILURE
    if deviation.is_sample and not deviation.unrounded_use and max(error, deviation.peak) < _COARSE_SAMPLE:
        return _Harm.SLIGHT
    if sink == "choice":
        return _Harm.FAILURE if error > _MANY_FLIPS else _Harm.WARNING if error > _NOTABLE_FLIPS else _Harm.SLIGHT
    if not _is_beyond_rounding(deviation):
        return _Harm.SLIGHT
    if sink == "loss" or (sink == "read" and deviation.phase != "evaluation"):
        # A loss may be a small difference of large terms, as a critic's is. Any real harm shows in its gradient.
        return _Harm.WARNING if error > LARGE_ERROR else _Harm.SLIGHT
    # Unless an operator magnified it earlier, an error that shows in backward may have grown there.
    grew_in = deviation.magnified.phase if deviation.magnified else deviation.phase
    if sink == "operand" and (grew_in != "backward" or deviation.unrounded_use):
        return _Harm.FAILURE if error > _LARGE_FORWARD_ERROR or deviation.peak > LARGE_ERROR else _Harm.WARNING
    if error > LARGE_ERROR:
        return _Harm.FAILURE
    return _Harm.WARNING if error > _NOTABLE_ERROR else _Harm.SLIGHT


def _precision_finding(fault: list[Deviation], evidence: Evidence, account: str = "") -> Finding:
    worst = fault[0]
    rounded, magnified, dtype = worst.rounded, worst.magnified, name_of(worst.dtype)
    operator, scope = describe_operator(rounded.operator), describe_scope(rounded, evidence)
    value = "a random sample" if worst.is_sample else "a tensor"
    action = f"casts {value} to {dtype}" if operator == CAST else f"computes {operator} in {dtype}"
    seen = f"{describe_line(rounded) or 'The program'} {action}" + (f", in {scope}." if scope else ".")
    if worst.unrounded_use:
        seen += f" The unrounded sample is used too, by {describe_place(worst.unrounded_use, evidence)}."
    if worst.was_non_finite:
        seen += f" The result is inf or NaN in {dtype}, although it is finite in fp32."
    if magnified == rounded:
        seen += f" The result has a relative error of {percent(worst.peak)}."
    elif magnified:
        magnifier = describe_operator(magnified.operator)
        is_same_line = replace(magnified, operator=rounded.operator, phase=rounded.phase) == rounded
        subject = f"{magnifier} on the same line" if is_same_line else describe_place(magnified, evidence)
        if is_same_line and magnified.phase == "backward":
            subject = "the backward pass of that line"
        effect = (
            "makes it finite again, with an error of" if worst.was_non_finite else "magnifies the rounding error to"
        )
        seen += f" Then {subject} {effect} {percent(worst.peak)}."
    seen += f" {_describe_effect(worst)}{account}{more(len({x.rounded.source for x in fault}) - 1, 'line')}"
    seen += describe_cuda_autocast(rounded, worst.dtype, evidence)
    where = (magnified or rounded).module or rounded.module
    return found("precision-loss", worst.step or None, where, seen, _advise(worst), source=rounded.source)


def _advise(deviation: Deviation) -> str:
    rounded, magnified = deviation.rounded, deviation.magnified
    is_cast = describe_operator(rounded.operator) == CAST
    if deviation.sink == "integer":
        return "Keep indices and counts in an integer dtype, or in fp32."
    if deviation.unrounded_use:
        return "Keep the sample in fp32, or round it first and compute everything from the rounded sample."
    if deviation.sink == "choice":
        return f"Keep the values in fp32 from that line through {describe_operator(deviation.subject or '')}."
    if rounded.phase == "optimizer":
        return "Compute the update in fp32, and keep any state that it uses in fp32."
    # The backward pass magnifies an error at lines that come before the rounding.
    if magnified and magnified.source != rounded.source and magnified.phase == rounded.phase:
        through = describe_line(magnified) or describe_operator(magnified.operator)
        return f"Keep the values in fp32 from that line through {through}, and cast only the final result."
    if is_cast and magnified == rounded:
        return f"Keep that tensor in fp32, or rescale it so that it fits the range of {name_of(deviation.dtype)}."
    if is_cast:
        return "Keep that tensor in fp32, and cast only the results that are computed from it."
    if rounded.operator.removeprefix("aten.").startswith(_ACCUMULATORS):
        return "Add the terms up in an fp32 tensor, and cast only the total."
    return "Compute that line in fp32: call `.float()` on its inputs, and keep its result in fp32."


def _overflow_finding(deviation: Deviation, evidence: Evidence) -> Finding:
    place = deviation.rounded
    seen = (
        f"During evaluation, {describe_place(place, evidence)} produces an inf or NaN in {name_of(deviation.dtype)}, "
        f"which reaches {sink_text(deviation)}. In fp32 the same value is finite."
    )
    seen += describe_cuda_autocast(place, deviation.dtype, evidence)
    remedy = "Compute that line in fp32. Loss scaling has no effect on evaluation."
    return found("non-finite", deviation.step or None, place.module, seen, remedy, source=place.source)


def sink_text(deviation: Deviation) -> str:
    """Name the value at which the error was measured."""
    operator = describe_operator(deviation.subject or "")
    return {
        "operand": f"an input of {operator} further on"
        + (" in the backward pass" if deviation.phase == "backward" else ""),
        "loss": "the loss",
        "gradient": f"the gradient of {deviation.subject}",
        "update": f"a term in the update of {deviation.subject}",
        "integer": f"the integer result of {operator}",
        "choice": f"the {'input' if math.isinf(deviation.error) else 'choice'} of {operator}",
        "read": "a value that the program reads into Python",
    }[deviation.sink]


def _describe_effect(deviation: Deviation) -> str:
    subject = sink_text(deviation)
    subject = f"{'During evaluation' if deviation.phase == 'evaluation' else 'As a result'}, {subject}"
    explained = f"; ordinary rounding explains {percent(deviation.explained)}" if deviation.explained else ""
    if deviation.sink in ("integer", "choice"):
        return f"{subject} differs from the fp32 result in {percent(deviation.error)} of its elements{explained}."
    return f"{subject} ends up {percent(deviation.error)} away from its fp32 value{explained}."


def check_lost_updates(evidence: Evidence) -> Verdicts:
    """Find changes that round away in half-precision tensors, and weights that lag behind their fp32 masters."""
    yield from evidence.unprobed("masters", check="lost-updates")
    # BatchNorm's running statistics are judged under the cause `buffers`.
    changes = [x for x in evidence.probed(LostChange) if x.tensor not in evidence.running_statistics]
    yield from _judge_beside_reference(changes, _judge_changes, evidence)
    yield from _check_master_weights(evidence)


def _judge_changes(changes: list[LostChange], evidence: Evidence) -> Iterator[Finding | Suspect]:
    def priority(x: LostChange) -> tuple[int, ...]:
        weights_stall = x.role == "weights" and _lost_share(x) > _NOTABLE_LOST_SHARE
        return _rate_change(x), not weights_stall, -math.floor(100 * _lost_share(x))

    notable = sorted((x for x in changes if _rate_change(x) is not _Harm.SLIGHT), key=priority)
    for fault in group_by_fault(notable, _line_and_tensor):
        harm = _rate_change(fault[0])
        finding = _lost_update_finding([x for x in fault if _rate_change(x) is harm])
        yield _as_verdict(finding, harm, _rate_change(notable[0]), Phase.UPDATE, evidence)


def _line_and_tensor(change: LostChange) -> set[object]:
    """All lines that change one parameter or its optimizer state share one fault."""
    if change.tensor is None:
        return {change.place.source}
    # A moving average of the weights has their names, but is another tensor.
    return {change.place.source, (change.parameter, change.role == "other")}


def _lost_share(change: LostChange) -> float:
    """Return the share that rounds away. For weights it is relative to the whole update, not just this operator's."""
    return change.lost * change.share if change.role == "weights" else change.lost


def _rate_change(change: LostChange) -> _Harm:
    if _lost_share(change) > _LARGE_LOST_SHARE:
        return _Harm.FAILURE
    is_notable = _lost_share(change) > _NOTABLE_LOST_SHARE or change.lost > _LARGE_LOST_SHARE
    return _Harm.WARNING if is_notable else _Harm.SLIGHT


def _lost_update_finding(fault: list[LostChange]) -> Finding:
    worst = fault[0]
    tensor = worst.tensor or "a tensor that is kept between steps"
    if worst.tensor and worst.role == "state":
        tensor = f"the optimizer state {tensor}"
    elif worst.tensor and worst.role == "other":
        tensor += " (a tensor that no optimizer trains, such as a moving average)"
    # One line, such as optimizer.step(), may change a tensor several times. Name the operator of a minor change.
    part = "" if worst.share > _LARGE_LOST_SHARE else f" made by {describe_operator(worst.place.operator)}"
    seen = (
        f"{describe_line(worst.place) or 'The program'} updates {tensor} in {name_of(worst.dtype)}, and "
        f"{percent(worst.lost)} of the change{part} is rounded away: it is too small to move the stored values."
        f"{more(len({x.tensor for x in fault}) - 1, 'tensor')}"
    )
    remedy, expected = _LOST_UPDATE_REMEDIES[worst.role], f"up to {percent(_NOTABLE_LOST_SHARE)}"
    return found("lost-updates", worst.step, worst.tensor, seen, remedy, expected=expected, source=worst.place.source)


def _check_master_weights(evidence: Evidence) -> Verdicts:
    starts_elsewhere = "starting-weights" not in evidence.intended and bool(find_other_starting_weights(evidence))
    for masters in evidence.probed(Masters):
        if starts_elsewhere and is_before_any_update(masters, evidence):
            continue
        if stale := [name for name, apart in masters.apart.items() if apart > STALE]:
            seen = (
                f"By step {masters.step}, the model's {stale[0]} is {percent(masters.apart[stale[0]])} away from its "
                f"fp32 master weight.{more(len(stale) - 1, 'tensor')}"
            )
            remedy = (
                "Copy the master weights into the model after every optimizer step. After loading a checkpoint, copy "
                "the model into the master weights."
            )
            # The finding has no step, because the fault began at some step before the probe's.
            yield Suspect(found("stale-weights", None, stale[0], seen, remedy, expected=f"up to {percent(STALE)}"))


def check_stored_dtypes(evidence: Evidence) -> Verdicts:
    """Find optimizer state and constants that are in half precision in the case, and in fp32 in the reference."""
    check = "dtypes of state and constants"
    yield from evidence.unprobed("lasting", check=check)
    # Each optimizer's last record is used, since its state has had time to fill by then.
    case, reference = (
        {x.optimizer: x for x in run.probed(PersistentDtypes)} for run in (evidence.trace, evidence.reference)
    )
    if case and not reference:
        yield NotChecked(check, "the baseline does not record them; refresh the baseline to check them")
    pairs = [(case[index], reference[index]) for index in case if index in reference]

    state = [x for stored, expected in pairs for x in _find_coarser(stored.state, expected.state)]
    # Where the optimizer was measured to lose changes, `check_lost_updates` reports the same fault with its line.
    is_reported = any(x.role != "other" and _rate_change(x) is not _Harm.SLIGHT for x in evidence.probed(LostChange))
    if state and not is_reported:
        name, kept = state[0]
        seen = f"The optimizer state {name} {_describe_storage(kept)} Small changes to it can round away."
        seen += more(len(dict(state)) - 1, "state tensor")
        remedy = "Keep the optimizer's state in fp32. The harm may show only after many steps."
        finding = found("lost-updates", _first_coarse_step(evidence, name), name, seen, remedy, expected="fp32")
        yield _suspect(finding, Phase.UPDATE, evidence)

    coarser = (x for stored, expected in pairs for x in _find_coarser(stored.constants, expected.constants))
    if constants := [(name, kept) for name, kept in coarser if name not in evidence.running_statistics]:
        name, kept = constants[0]
        seen = f"The constant {name} {_describe_storage(kept)}{more(len(dict(constants)) - 1, 'constant')}"
        remedy = "Keep that constant in fp32 when you cast the model. Longer inputs can magnify its rounding error."
        finding = found("precision-loss", _first_coarse_step(evidence, name), name, seen, remedy, expected="fp32")
        yield _suspect(finding, Phase.FORWARD, evidence)


def _find_coarser(case: dict[str, StoredDtype], reference: dict[str, StoredDtype]) -> list[tuple[str, StoredDtype]]:
    """Compare the values and not only the dtypes: half precision holds a mask or a small counter exactly."""
    needs_fp32 = {name for name, kept in reference.items() if kept.holds not in HALF_DTYPES}
    return [(name, kept) for name, kept in case.items() if name in needs_fp32 and kept.holds in HALF_DTYPES]


def _first_coarse_step(evidence: Evidence, name: str) -> int:
    by_step = ((x.step, (x.state | x.constants).get(name)) for x in evidence.trace.probed(PersistentDtypes))
    return min(step for step, kept in by_step if kept and kept.holds in HALF_DTYPES)


def _describe_storage(kept: StoredDtype) -> str:
    if kept.dtype in HALF_DTYPES:
        return f"is stored in {name_of(kept.dtype)}, while the reference stores it in fp32."
    return f"holds values that were rounded to {name_of(kept.holds)}, while the reference's have fp32 precision."


def _as_verdict(
    finding: Finding, harm: _Harm, worst_harm: _Harm, phase: Phase | None, evidence: Evidence
) -> Finding | Suspect:
    """Set a finding's severity. If the check's worst fault (`worst_harm`) fails the case, milder ones only warn."""
    if harm is _Harm.FAILURE:
        return finding
    if worst_harm is _Harm.FAILURE:
        return replace(finding, severity="warning")
    return _suspect(finding, phase, evidence)


def _suspect(finding: Finding, phase: Phase | None, evidence: Evidence) -> Suspect:
    # Rounding never multiplies all gradients by one factor. Updates that round away do come out smaller.
    factors = ["gradient-scale"] if finding.cause == "lost-updates" else ["gradient-scale", "update-scale"]
    return Suspect(finding, cannot_explain=causes_beyond(evidence, phase, *factors))


def _judge_beside_reference(
    records: list[Record], judge: Callable[[list[Record], Evidence], Iterator[Finding | Suspect]], evidence: Evidence
) -> Verdicts:
    """Judge the case's own records apart from those that the reference has too, so that neither hides the other."""
    shared = [x for x in records if _is_in_reference(x, evidence)]
    yield from judge([x for x in records if x not in shared], evidence)
    yield from (Shared(x) for x in judge(shared, evidence) if isinstance(x, Finding) and x.severity == "failure")


def _is_in_reference(record: Deviation | LostChange, evidence: Evidence) -> bool:
    """Line numbers move as a program is edited, so records are matched by their operator and their module or tensor."""

    def describe(x: Deviation | LostChange) -> tuple[object, str | None, float]:
        if isinstance(x, LostChange):
            return (x.dtype, x.place.operator), x.tensor, x.lost
        return (x.dtype, x.rounded.operator, x.rounded.phase, x.sink), x.rounded.module, x.error

    if evidence.baseline is None:  # an optimizer's own casts, such as Muon's, would be in a forced reference too
        return isinstance(record, Deviation) and record.rounded.phase == "optimizer"
    kind, name, size = describe(record)
    in_reference = [describe(x) for x in evidence.reference.probes if isinstance(x, Deviation | LostChange)]
    as_large = (x for other, x, other_size in in_reference if other == kind and size <= OVER_REFERENCE * other_size)
    # A wrapper around either model puts a prefix on its names.
    return any(f".{x}".endswith(f".{name}") or f".{name}".endswith(f".{x}") for x in as_large)
