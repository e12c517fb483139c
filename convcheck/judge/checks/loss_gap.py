"""The format itself costs the model little: its loss stays near fp32's, at the same weights and batch."""

from __future__ import annotations

from convcheck.baseline import learning
from convcheck.core.findings import Finding, NotChecked, Severity, Suspect, Verdicts, found, module_text, percent, some
from convcheck.core.formats import FORMATS, name_of
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.loss_gap import LossGap, loss_gaps
from convcheck.judge.facts.shadow import place_text
from convcheck.trace.events import FORCED_AMP
from convcheck.trace.shadow_events import RoundingCost
from convcheck.trace.signals import LOSS

_FEWEST_STEPS = 3
"""Fewer give no useful standard error."""
_WITHOUT_FLOOR = 3
"""Times the limit. A smaller gap that the loss's curvature does not account for may be luck in how weights round."""
_CONVERGED = 1e-4
"""Of the first loss. A cost this small limits only a loss that has fallen ten-thousandfold."""
_FALLS_FURTHER = 20
"""A loss that is still falling may well end this many times lower, and its floor stays where it is."""
_CROSS_ENTROPY_FALLS_FURTHER = 2
"""A cross-entropy's curvature falls with it, and so does the cost of rounding."""
_MOST_OF_IT, _MOST_PLACES = 0.8, 3
"""Places are named until they account for this share of the cost."""
_LEAST_SHARE = 0.03
"""A place with less is no answer, even if none has more."""


def check(evidence: Evidence) -> Verdicts:
    gaps = loss_gaps(evidence)
    yield from _not_checked(evidence, gaps)
    said = [x for gap in gaps if len(gap.steps) >= _FEWEST_STEPS and (x := _judged(gap, evidence))]
    yield from sorted(said, key=lambda x: 1 if isinstance(x, Suspect) else 0 if x.severity == "failure" else 2)[:1]


def _not_checked(evidence: Evidence, gaps: list[LossGap]) -> Verdicts:
    if not gaps and evidence.precision != "fp32" and evidence.reruns:
        reason = "the shadow step could not follow any late step in fp32 as far as its loss"
        if evidence.precision == "tf32":
            reason = "TF32 rounds inside kernels, where the shadow step cannot follow it"
        yield NotChecked("loss-gap", next((x.reason for x in evidence.unprobed("shadow", check="loss-gap")), reason))
    for gap in gaps:
        if len(gap.steps) < _FEWEST_STEPS:
            yield NotChecked("loss-gap", f"it was measured in fewer than {_FEWEST_STEPS} steps, too few to judge")
        if gap.restarts:
            reason = "the shadow step cannot run that in fp32, so earlier rounding on that path is left out"
            yield NotChecked(f"loss-gap before {some(gap.restarts, 3)}", reason)
        if gap.evicted:
            yield NotChecked("part of loss-gap", "some values did not fit into the shadow step's memory budget")


def _judged(gap: LossGap, evidence: Evidence) -> Finding | Suspect | None:
    # A signed loss may be shifted by any constant, so it is measured by how far it moves.
    size = gap.in_fp32 if gap.is_positive else max(abs(gap.in_fp32), max(gap.losses) - min(gap.losses))
    allowed, negligible = evidence.max_loss_gap * size, _CONVERGED * abs(gap.losses[0])
    if not size:
        return None
    is_falling = _is_falling(gap, evidence)
    is_certain = gap.floor.exceeds(allowed) or gap.gap.exceeds(_WITHOUT_FLOOR * allowed)
    if is_certain and gap.gap.mean > max(allowed, negligible) and (gap.is_positive or is_falling):
        return _as_it_ran(_finding(gap, evidence, size, "failure"), gap, evidence)
    if gap.floor.exceeds(allowed) or gap.gap.exceeds(allowed):
        warning = _finding(gap, evidence, size, "warning")
        return Suspect(warning) if max(gap.floor.mean, gap.gap.mean) > negligible else warning
    further = _CROSS_ENTROPY_FALLS_FURTHER if gap.is_cross_entropy else _FALLS_FURTHER
    if is_falling and gap.floor.exceeds(max(allowed / further, negligible)):
        return _finding(gap, evidence, size, "warning")
    return None


def _is_falling(gap: LossGap, evidence: Evidence) -> bool:
    """In the case or in the reference, since the format may be what keeps it from falling."""
    name = LOSS.of_optimizer(gap.optimizer)
    falls = (learning.falls(signals).get(name) for signals in (evidence.signals, evidence.baseline.signals))
    return any(fall and fall.is_clear for fall in falls)


def _as_it_ran(finding: Finding, gap: LossGap, evidence: Evidence) -> Finding | Suspect:
    """Compiled code rounds a matmul's operands and result as eager mode does. It may keep other values in fp32."""
    if not evidence.trace.notes.get("graphs") or any(cost.has_matmul for cost, _ in _main_costs(gap)[:1]):
        return finding
    return Suspect(finding.with_remarks("That was measured in eager mode. A compiler may keep those values in fp32."))


def _finding(gap: LossGap, evidence: Evidence, size: float, severity: Severity) -> Finding:
    name, limit, costs = evidence.precision, percent(evidence.max_loss_gap), _main_costs(gap)
    loss = f"the loss of optimizer {gap.optimizer + 1}" if gap.optimizer else "the loss"
    measured = (
        f"At the same weights and batches, {loss} in {name} minus the loss in fp32 is {gap.gap}, as a mean of "
        f"{len(gap.steps)} steps from step {gap.steps[0]}."
    )
    whole = "the fp32 loss at those weights" if gap.is_positive else "this signed loss's size or range"
    of_size = f"of {whole}, {size:.3g}"
    if severity == "warning" and gap.has_floor:
        seen = (
            f"Rounding to {name} puts a floor of about {gap.floor.mean:.2g} under {loss}, at these weights. "
            f"So far the floor is {percent(gap.floor.mean / size)} {of_size}.{_origin(costs)} {measured}"
        )
    else:
        seen = f"{measured} That is {percent(gap.gap.mean / size)} {of_size}; the limit is {limit}.{_origin(costs)}"
    if severity == "failure" and FORCED_AMP in evidence.trace.notes:
        seen = f"{name} is not safe to switch on for the whole model. {seen}"
    place = costs[0][0].place if costs else None
    return found(
        "precision-loss",
        gap.steps[0],
        place.module if place else None,
        seen,
        f"{_remedy([cost for cost, _ in costs], evidence)} To accept the cost, raise max_loss_gap (--max-loss-gap).",
        expected=f"a gap of up to {evidence.max_loss_gap * size:.2g}",
        source=place.source if place else None,
        severity=severity,
    )


def _main_costs(gap: LossGap) -> list[tuple[RoundingCost, float]]:
    """With the share of each. Where there is a floor, its shares are far less noisy than the gap's."""
    whole = gap.floor.mean if gap.has_floor else gap.gap.mean
    shares = [(cost, (cost.floor if gap.has_floor else cost.gap) / whole) for cost in gap.costs]
    main: list[tuple[RoundingCost, float]] = []
    for cost, share in sorted(shares, key=lambda x: -x[1])[:_MOST_PLACES]:
        if share > _LEAST_SHARE and sum(x for _, x in main) < _MOST_OF_IT:
            main.append((cost, min(share, 1.0)))
    return main


def _origin(costs: list[tuple[RoundingCost, float]]) -> str:
    return "".join(f" {percent(share)} of it comes from {place_text(cost.place)}." for cost, share in costs)


def _remedy(costs: list[RoundingCost], evidence: Evidence) -> str:
    if not costs:
        return "Train this model in fp32, or keep parts of it in fp32 and check again."
    places = [module_text(x.place.module) if x.place.module else x.place.source or x.place.operator for x in costs]
    names = " and ".join(dict.fromkeys(places))
    if FORMATS[name_of(costs[0].dtype)].within:
        return f"Leave {names} out of {name_of(costs[0].dtype)}, and check again."
    has_half_weights = any(tensor.dtype == costs[0].dtype for _, tensor in evidence.trace.tensors.values())
    how = "with fp32 weights" if has_half_weights else "inside `torch.autocast(device_type, enabled=False)`"
    return f"Run {names} in fp32, {how} and on inputs cast with `.float()`. Then check again."
