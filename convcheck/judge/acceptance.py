"""Applies `accept:`, so that a known finding fails nothing and hides no other.

An accepted fault also moves the curves, and their bands can then neither fail the case nor clear it. So the rest is
judged on a variant of the case without that fault: its place is kept in fp32, or the reference is replayed with it.
Where neither is possible, the case gets a warning that its curves were not judged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from convcheck.core.causes import traits
from convcheck.core.errors import RunError
from convcheck.core.findings import Finding, found, some
from convcheck.core.places import LinePlace, parse_place
from convcheck.core.results import CaseResult, Note
from convcheck.judge.checks.places import has_layers
from convcheck.suite.schema import Case
from convcheck.trace.reader import Trace

_REMOVED_BY_FP32 = ("precision-loss", "non-finite")
_EFFECTS_OF_ROUNDING = ("precision-loss", "no-progress")


def find_acceptance(finding: Finding, acceptances: Sequence[str]) -> str | None:
    """Return the first CAUSE@PLACE that matches the finding. Only `*` matches a finding that has no place."""
    for acceptance in acceptances:
        cause, _, text = acceptance.partition("@")
        place = parse_place(text)
        name = finding.source if isinstance(place, LinePlace) else finding.where
        if cause == finding.cause and place.contains(name or ""):
            return acceptance
    return None


def warn_of_moved_curves(accepted: Finding) -> Finding:
    seen = (
        f"The run leaves its bands, as the accepted {accepted.cause} may explain. A further fault that shows only in "
        "the curves would go unnoticed."
    )
    return found("no-bands", None, None, seen, "Fix that fault to have the curves judged again.", severity="warning")


def judge_beside_accepted(
    result: CaseResult, case: Case, ranks: list[Trace], examine: Callable[[Case], CaseResult]
) -> CaseResult:
    """Judge the case again without its accepted faults. `examine` runs a variant of it, and gives its findings."""
    if not case.accept:
        return result
    first, variant, accepted = result, case, _list_accepted(result)
    while (further := _remove_faults(variant, result, ranks)) != variant:
        try:
            result, variant = examine(further), further
        except RunError as error:
            reason = (
                f"The accepted faults may hide others, and no run without them was judged. {str(error).splitlines()[0]}"
            )
            result = result.with_notes([Note("accepted", reason)])
            break
        accepted += [x for x in _list_accepted(result) if all(x.accepted != y.accepted for y in accepted)]
    if kept := variant.keep_fp32[len(case.keep_fp32) :]:
        rerun = f"a rerun in which convcheck kept {some([f'`{x}`' for x in kept])} in fp32"
        note = Note("rerun", f"The other checks and the plots are of {rerun}. The loss gap is that of the case itself.")
        findings = [x if x.accepted else x.with_remarks(f"This was measured in {rerun}.") for x in result.findings]
        result = replace(result, findings=findings)
        # The reader should still see what the case itself computes in, and what that costs.
        own = ("ran_as", "loss_gap", "loss_gap_error", "loss_gap_share", "loss_gap_steps")
        result = replace(result.with_notes([note]), **{name: getattr(first, name) for name in own})
    others = [x for x in result.findings if not x.accepted]
    unused = _warn_of_unused(case, accepted, others)
    return replace(
        result, findings=[*result.failures, *accepted, *(x for x in others if x in result.warnings), *unused]
    )


def _list_accepted(result: CaseResult) -> list[Finding]:
    return [x for x in result.findings if x.accepted]


def _remove_faults(case: Case, result: CaseResult, ranks: list[Trace]) -> Case:
    """Return the case as it would be without the result's accepted faults, as far as that can be arranged."""
    accepted, causes = _list_accepted(result), {x.cause for x in result.failures}
    in_fp32 = [x for x in accepted if x.cause in _REMOVED_BY_FP32]
    # Any other failure has decided the case, unless it may be an effect of the accepted one.
    if causes.difference(_EFFECTS_OF_ROUNDING if in_fp32 else ()):
        return case
    places = [_choose_place(x, ranks) for x in in_fp32]
    intended = [x.cause for x in accepted if x not in in_fp32 and traits(x.cause).intendable]
    changes = {
        "keep_fp32": case.keep_fp32 + [x for x in dict.fromkeys(places) if x not in case.keep_fp32],
        "intended": case.intended + [x for x in dict.fromkeys(intended) if x not in case.intended],
    }
    if all(value == getattr(case, key) for key, value in changes.items()):
        return case
    return case.model_copy(update=changes | {"same_as": None})  # the case itself has been held to its partner


def _choose_place(finding: Finding, ranks: list[Trace]) -> str:
    """Keep as little as possible in fp32, because a wider place would remove other faults too, and so hide them."""
    given, where = str(finding.accepted).partition("@")[2], finding.where
    if isinstance(parse_place(given), LinePlace):
        return given
    if where is None:
        return finding.source or given
    return finding.source if finding.source and has_layers(where, ranks) else where


def _warn_of_unused(case: Case, accepted: list[Finding], others: list[Finding]) -> Iterator[Finding]:
    for acceptance in dict.fromkeys(case.accept):
        if any(find_acceptance(x, [acceptance]) for x in accepted):
            continue
        cause = acceptance.partition("@")[0]
        places = [f"`{cause}@{x.source or x.where or '*'}`" for x in others if x.cause == cause]
        seen = f"`{acceptance}` is accepted, but it matches no finding of this run."
        seen += f" The run has {some(places, 3)}." if places else ""
        remedy = "If the fault is fixed, remove it from `accept:`. If its line has moved, give the new one."
        yield found("unused-acceptance", None, None, seen, remedy, severity="warning")
