"""A case's verdict as one sentence that can be pasted into a pull request. It claims only what was checked."""

from __future__ import annotations

import re

from convcheck.core.causes import traits
from convcheck.core.findings import estimate_text, percent
from convcheck.core.formats import FORMATS
from convcheck.core.results import CaseResult


def sentence(case: CaseResult) -> str:
    """Every pass has one. Other outcomes have one only if convcheck applied the format, to say whether it is safe."""
    if case.outcome == "passed" and case.failures:
        return f"This case fails with {case.cause}, as its suite expects, so it does not show that training is healthy."
    if case.outcome == "passed":
        unchecked = list(dict.fromkeys(x.check for x in case.not_checked))
        return _of_pass(case) + (f"; not checked: {', '.join(unchecked)}." if unchecked else ".")
    if case.force_amp and case.outcome == "failed" and case.cause != "unexpected-pass":
        unsafe = f"{case.precision} is not safe to switch on"
        return "" if _leads_with(case, unsafe) else f"{unsafe} as the program stands."
    if case.force_amp and case.outcome == "error":
        return f"This does not show whether {case.precision} is safe to switch on."
    return ""


def gap(case: CaseResult) -> str:
    """The loss gap and its standard error. Empty if it was not measured."""
    return "" if case.loss_gap is None else estimate_text(case.loss_gap, case.loss_gap_error)


def gap_in_full(case: CaseResult) -> str:
    if case.loss_gap is None or _leads_with(case, f" {gap(case)},"):
        return ""
    steps, told = case.loss_gap_steps, "That is its loss minus fp32's at the same weights"
    if len(steps) > 1:
        told += f": the mean and standard error of {len(steps)} steps from step {steps[0]}"
    elif steps:
        told += f", at step {steps[0]}"
    return f"Loss gap: {_gap_and_share(case)}. {told}."


def _leads_with(case: CaseResult, words: str) -> bool:
    """Whether its first failure, which every report gives in full, has said this already."""
    return bool(case.failures) and words in case.failures[0].message


def is_quick(case: CaseResult) -> bool:
    return any(x.check == "bands" for x in case.not_checked)


def _gap_and_share(case: CaseResult) -> str:
    share = case.loss_gap_share
    return gap(case) + ("" if share is None else f" ({percent(abs(share))} of the fp32 loss)")


def _of_pass(case: CaseResult) -> str:
    doubts = _doubts(case)
    but = f", but {', and '.join(doubts)}" if doubts else ""
    if not case.precision:
        against = "by its own shape, with no reference" if case.band_used is None else "against its references"
        return f"This log{f' of {case.steps:,} values' if case.steps else ''} passed {against}{but}"
    rest = "" if case.loss_gap is None else f", with a loss gap of {_gap_and_share(case)}"
    rest += f", apart from intended differences in {', '.join(case.intended)}" if case.intended else ""
    if doubts:
        unsafe = f", so this does not show that {case.precision} is safe to switch on" if case.force_amp else ""
        passed = "passed a quick check of" if is_quick(case) else "passed over"
        return f"{case.precision} training {passed} {_extent(case)}{rest}{but}{unsafe}"
    if case.force_amp:
        scaling = " and dynamic loss scaling" if FORMATS[case.precision].needs_scale else ""
        safe = f"{case.precision} is safe to switch on, judging by {_extent(case)}"
        return f"{safe}: under autocast{scaling} it tracked fp32{rest}"
    reference = "its baseline" if case.precision == "fp32" else "fp32"
    return f"{case.precision} training tracked {reference} over {_extent(case)}{rest}"


def _extent(case: CaseResult) -> str:
    """Results of release 0.1.0 do not hold the number of steps."""
    steps = f"{'the first ' * bool(case.notes_of('stopped'))}{case.steps:,} steps" if case.steps else "the steps judged"
    device = case.environment.get("gpu") or case.environment.get("device")
    return steps + (f" on {'a CPU' if device == 'cpu' else device}" if device else "")


def _doubts(case: CaseResult) -> list[str]:
    """What keeps it from being a plain pass."""
    doubts = []
    if is_quick(case):
        doubts.append("its curves were not compared with fp32's")
    if any(x.check == f"loss at steps 1 to {case.steps}" for x in case.not_checked):
        doubts.append("the band around its loss was too wide to judge any step")
    if case.loss_gap is None and case.precision not in ("", "fp32", "tf32"):
        doubts.append("its loss gap was not measured")
    # A warning about the program's files says nothing of its training.
    warnings = [x for x in case.warnings if x.cause != "files"]
    if causes := list(dict.fromkeys(x.cause for x in warnings if not traits(x.cause).unproven)):
        doubts.append(f"it has {'warnings' if causes[1:] else 'a warning'} ({', '.join(causes)})")
    if unproven := [_clause(x.message) for x in warnings if traits(x.cause).unproven]:
        doubts.append(f"that proves little ({'; '.join(unproven)})")
    return doubts


def _clause(message: str) -> str:
    """The first statement of a message, to stand inside a sentence."""
    first = re.split(r"[.:](?:\s|$)", message)[0]
    return first[:1].lower() + first[1:]
