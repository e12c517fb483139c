"""The sentences that all reports share, so that a verdict reads the same in each of them.

`describe_case` gives a case's result in full, `conclude` its one-sentence conclusion, and `overview` a suite's table.
Any name or message may hold the user's own text, so everything returned here has its control characters escaped.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from convcheck.core.causes import traits
from convcheck.core.findings import NEEDS_REFERENCE, Finding, estimate_text, percent, some, step_text
from convcheck.core.formats import FORMATS
from convcheck.core.results import OUTCOMES, CaseResult, Results, SuiteResult
from convcheck.report.fix import describe_fix

# Characters that XML cannot hold, that control a terminal, or that would reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
FRESH_BASELINE = "No stored baseline was used, so a regression that also affects the reference cannot be detected."
_BAND_USED = '"Band used" is the largest deviation, where 100% is the edge of the band'
TERMS = {
    "band": f"the range of a loss or a norm that rounding alone explains. {_BAND_USED}",
    "twin": "a run of the reference with rounding error added; the spread of the twins sets the band",
    "loss gap": "the case's loss minus the fp32 loss at the same weights and batch, ± its standard error",
    "replay": "a run of the reference that skips the same steps as the case, and has its intended differences",
    "probe": "an extra measurement within one training step, which does not change the training",
    "shadow step": "a training step in which each operation is also computed in fp32, for comparison",
}
LOG_TERMS = {
    "band": f"the range of a loss that is expected from the reference runs. {_BAND_USED}. "
    "A log fails only if it stays outside the band to its end"
}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def clipped(text: str, most: int = 10_000) -> str:
    """Shorten a text by cutting out its middle, because a log names the cause of a crash at its end."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most // 2 * 2:,} characters left out] {text[-(most // 2) :]}"


def define_terms(shown: Iterable[str], of_logs: bool = False) -> list[str]:
    """Return a definition for each of convcheck's own terms that appears in the text shown."""
    whole, terms = "\n".join(shown).lower(), LOG_TERMS if of_logs else TERMS
    return [f"{term.capitalize()}: {meaning}." for term, meaning in terms.items() if re.search(rf"\b{term}s?\b", whole)]


def label(suite: str, case: str) -> str:
    return one_line(f"{suite}::{case}")


def format_band_share(used: float) -> str:
    """Format a share of a band: "30%" or "3.5x"."""
    if used < 2:
        return f"{used:.0%}"
    return f"{used:.1f}x" if used < 9.95 else f"{used:.0f}x" if used < 1e5 else f"{used:.0e}x"


def band_used(case: CaseResult) -> str:
    return "" if case.band_used is None else format_band_share(case.band_used)


# One finding


def title(finding: Finding) -> str:
    return one_line(finding.cause + (f" at {finding.unit} {step_text(finding.step)}" if finding.step else ""))


def source_line(finding: Finding) -> str:
    """Return "train.py:35: CODE". If the code is unknown, return the location, unless the message already has it."""
    if finding.source and finding.source_text:
        return one_line(f"{finding.source}: {finding.source_text.strip()}")
    is_unnamed = finding.source and finding.source not in split_message(finding)[0]
    return one_line(f"at {finding.source}") if is_unnamed else ""


def _title_and_source(finding: Finding) -> str:
    return title(finding) + (one_line(f" ({finding.source})") if finding.source else "")


def split_message(finding: Finding, lead: Finding | None = None) -> tuple[str, list[str]]:
    """Split a message into what was observed and the lines of advice after it.

    `lead` is the case's first failure. A later one is usually its effect, so its advice is dropped as misleading. A
    later failure with a source line is a separate fault, and keeps the advice that `lead` has not already given.
    """
    observed, *advice = finding.message.split("\n")
    if lead and finding is not lead:
        advice = [line for line in advice if finding.source and line not in lead.message.split("\n")]
        first, _, rest = observed.partition(". ")
        if rest and not finding.source and f"{first}." in lead.message:
            observed = rest
    return observed, advice


def split_reason(case: CaseResult) -> tuple[str, list[str]]:
    """Split the reason for an error or a skip into its summary and the lines after it, such as the end of a log."""
    summary, *rest = (case.reason or "").split("\n")
    return summary, rest


def further_warnings(case: CaseResult) -> list[Finding]:
    """Return the case's warnings, without the one that is the reason for an error under --strict."""
    return [x for x in case.warnings if not (x.seen and case.reason and case.reason.startswith(x.seen))]


def describe_finding(finding: Finding) -> str:
    """Describe a finding by itself, as `convcheck watch` prints it."""
    kind = "FAILED" if finding.severity == "failure" else "WARNING"
    return printable("\n  ".join([f"{kind} {title(finding)}", *_describe_failures([finding])]))


# One case


def describe_case(suite: str, case: CaseResult) -> str:
    """Describe a case's result in full: its headline, with the details indented below."""
    outcome = "FIX FOUND" if has_proven_fix(case) else case.outcome.upper()
    first = f"{outcome} {label(suite, case.name)}  {headline(case)}".rstrip()
    return "\n".join([first, *(f"  {line}" for line in details(case))])


def has_proven_fix(case: CaseResult) -> bool:
    """Whether the result is that of a proof by `convcheck fix`, and not that of the program as it stands."""
    return case.fix is not None and case.fix.outcome == "proven"


def headline(case: CaseResult) -> str:
    """Say in one line why the case has its outcome. Empty for a pass with no warnings."""
    if case.reason:
        return one_line(split_reason(case)[0])
    if not case.failures:
        warnings = sorted(case.warnings, key=lambda x: x.cause != "no-bands")
        fixed = case.fix.findings if case.fix and has_proven_fix(case) else []
        parts = [*(f"passes with the fix for {x.cause}" for x in fixed), *(_name_warning(case, x) for x in warnings)]
        return "; ".join(dict.fromkeys(parts))
    lead = title(case.failures[0])
    if case.outcome == "passed":
        others = [f"also {', '.join(map(_title_and_source, case.failures[1:]))}"] if case.failures[1:] else []
        caveats = [_name_warning(case, x) for x in case.warnings if x.cause == "ended-early" or _limits_evidence(x)]
        return "; ".join([f"{lead}, as expected", *others, *caveats])
    if case.expect and case.cause != "unexpected-pass":
        return f"{lead}, where {one_line(case.expect)} was expected"
    return lead


def name_reference(precision: str) -> str:
    return "fp32" if precision == "fp32" else f"the {precision} reference"


def no_bands(case: CaseResult) -> str:
    after = f" after step {case.banded_steps}" if case.banded_steps else ""
    return f"the curves cannot be compared with {name_reference(case.reference_precision)}{after}"


def _name_warning(case: CaseResult, finding: Finding) -> str:
    if finding.accepted:
        return f"accepted: {_title_and_source(finding)}"
    return f"warning: {no_bands(case) if finding.cause == 'no-bands' else _title_and_source(finding)}"


def warning_kind(finding: Finding) -> str:
    return "Accepted" if finding.accepted else "Warning"


def _limits_evidence(warning: Finding) -> bool:
    return traits(warning.cause).unproven


def details(case: CaseResult) -> list[str]:
    """Return the lines under the headline: the findings, the conclusion, and how to reproduce a failure."""
    _, lines = split_reason(case)
    if case.outcome == "passed":
        lines.append(conclude(case))
    lines += _describe_failures(case.failures)
    lines += _describe_warnings(further_warnings(case))
    if case.outcome != "passed" or case.failures:  # the conclusion of a pass already has the loss gap
        lines += filter(None, [describe_loss_gap(case)])
    if case.outcome != "passed":
        lines += filter(None, [conclude(case)])
    lines += case.notes_of("accepted", "rerun", "history")
    lines += describe_fix(case)
    if case.outcome in ("failed", "error") and case.reproduce:
        lines.append(f"Reproduce: {one_line(case.reproduce)}")
    return [printable(line) for line in lines]


def _describe_failures(failures: list[Finding]) -> list[str]:
    lines = []
    for position, finding in enumerate(failures):
        observed, advice = split_message(finding, failures[0])
        lines.append(f"Also {title(finding)}: {observed}" if position else observed)
        lines += _indent([source_line(finding)]) + (_indent(advice) if position else advice)
    return lines


def _describe_warnings(warnings: list[Finding]) -> list[str]:
    """Join the warnings that have the same cause and source line, so that their shared advice appears once."""
    groups: dict[tuple[str, str | None], list[Finding]] = {}
    for warning in warnings:
        groups.setdefault((f"{warning_kind(warning)}, {title(warning)}", warning.source), []).append(warning)
    lines = []
    for (name, _), group in groups.items():
        observed, advice = zip(*map(split_message, group), strict=True)
        message = " ".join(dict.fromkeys([*observed, *(line for each in advice for line in each)]))
        lines += [f"{name}: {message}", *_indent([source_line(group[0])])]
    return lines


def _indent(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines if line]


def describe_background(case: CaseResult) -> list[str]:
    """Return the background of a verdict: what ran, what was and was not checked, and what its terms mean."""
    command = case.command and f"Command: {case.command}"
    checked = f"Checked: {', '.join(list_checks(case))}." if list_checks(case) else ""
    lines = list(filter(None, [command, checked, describe_dtypes(case), describe_gpu(case)]))
    lines += [*case.notes, *(f"Not checked: {x.check} ({x.reason})." for x in case.not_checked)]
    lines += define_terms([*details(case), *lines], of_logs=not case.precision)
    return [one_line(line) for line in lines]


def describe_dtypes(case: CaseResult) -> str:
    subject = "Matmuls and convolutions" if case.has_matmuls else "The model has no matmul. Its other operations"
    return f"{subject} ran as {case.ran_as}." if case.ran_as else ""


def describe_gpu(case: CaseResult) -> str:
    environment, parts = case.environment, []
    if "gpu" in environment:
        names = {"driver": "driver", "cuda": "CUDA", "cudnn": "cuDNN"}
        versions = "".join(f", {name} {environment[key]}" for key, name in names.items() if key in environment)
        parts.append(f"GPU: {environment['gpu']}{versions}.")
    if "attention" in environment:
        parts.append(f"Attention kernel: {environment['attention']}.")
    return " ".join(parts)


def list_checks(case: CaseResult) -> list[str]:
    measured = {"the loss gap": case.loss_gap, "fp16's range": case.largest_activation}
    return case.checks + [name for name, figure in measured.items() if figure is not None]


# The conclusion


def conclude(case: CaseResult) -> str:
    """Return a one-sentence conclusion, which claims only what was checked and can be pasted into a pull request.

    Every pass has one. A failure or an error has one only under `force_amp`, to say whether the format is safe.
    """
    conclusion = ""
    if case.outcome == "passed" and case.failures:
        conclusion = f"This case fails with {case.cause}, as the suite expects, so it does not show healthy training."
    elif case.outcome == "passed":
        among_doubts = ("bands", NEEDS_REFERENCE)
        unchecked = ", ".join(dict.fromkeys(x.check for x in case.not_checked if x.check not in among_doubts))
        conclusion = "With the fix, " if has_proven_fix(case) else ""
        conclusion += _conclude_pass(case) + (f"; not checked: {unchecked}." if unchecked else ".")
    elif case.force_amp and case.outcome == "failed" and case.cause != "unexpected-pass":
        unsafe = f"{case.precision} is not safe to switch on"
        conclusion = "" if _first_failure_says(case, unsafe) else f"{unsafe} for this program as it is."
    elif case.force_amp and case.outcome == "error":
        conclusion = f"This run does not show whether {case.precision} is safe to switch on."
    return one_line(conclusion)


def lacks_bands(case: CaseResult) -> bool:
    return any(x.check == "bands" for x in case.not_checked)


def lacks_reference(case: CaseResult) -> bool:
    return any(x.check == NEEDS_REFERENCE for x in case.not_checked)


def loss_gap(case: CaseResult) -> str:
    """Format the loss gap with its standard error. Empty if it was not measured."""
    return "" if case.loss_gap is None else estimate_text(case.loss_gap, case.loss_gap_error)


def describe_loss_gap(case: CaseResult) -> str:
    if case.loss_gap is None or (case.cause == "precision-loss" and _first_failure_says(case, f" {loss_gap(case)}")):
        return ""
    steps, when = case.loss_gap_steps, ""
    if steps:
        when = f", over {len(steps)} steps from step {steps[0]}" if len(steps) > 1 else f", at step {steps[0]}"
    return f"Loss gap to fp32 at the same weights: {_loss_gap_and_share(case)}{when}."


def _first_failure_says(case: CaseResult, words: str) -> bool:
    """Test whether the first failure contains `words`. Every report shows it in full, so they need no repeating."""
    return bool(case.failures) and words in case.failures[0].message


def _loss_gap_and_share(case: CaseResult) -> str:
    of_loss = case.loss_gap_share
    return loss_gap(case) + ("" if of_loss is None else f" ({percent(abs(of_loss))} of the fp32 loss)")


def _conclude_pass(case: CaseResult) -> str:
    doubts = _list_doubts(case)
    but = f", but {', and '.join(doubts)}" if doubts else ""
    if not case.precision:
        basis = "the checks that need no reference" if case.band_used is None else "against its references"
        return f"This log{f' of {case.steps:,} values' if case.steps else ''} passed {basis}{but}"
    extent = _describe_extent(case)
    gap = "" if case.loss_gap is None else f", with a loss gap of {_loss_gap_and_share(case)}"
    terms = f", apart from intended differences in {', '.join(case.intended)}" if case.intended else ""
    terms += f", while {some([f'`{x}`' for x in case.keep_fp32])} ran in fp32" if case.keep_fp32 else ""
    if case.notes_of("chance"):
        terms += " (it left a band, but reruns with other rounding did not confirm that)"
    if doubts:
        unproven = f", so this does not show that {case.precision} is safe to switch on" if case.force_amp else ""
        return f"{case.precision} training passed over {extent}{gap}{terms}{but}{unproven}"
    reference = name_reference(case.reference_precision)
    if case.force_amp:
        scaling = " and dynamic loss scaling" if FORMATS[case.precision].needs_scale else ""
        safe = f"{case.precision} is safe to switch on, judging by {extent}"
        lists = " (with CUDA's casting rules)" if case.environment.get("device") == "cpu" else ""
        return f"{safe}: under autocast{lists}{scaling} it tracked {reference}{gap}{terms}"
    if case.precision == case.reference_precision == "fp32":
        reference = "its baseline"
    elif case.notes_of("excused"):
        return f"{case.precision} training is closer to fp32 than {reference} over {extent}{gap}{terms}"
    return f"{case.precision} training tracked {reference} over {extent}{gap}{terms}"


def _describe_extent(case: CaseResult) -> str:
    first = "the first " if case.notes_of("stopped") else ""
    steps = f"{first}{case.steps:,} steps" if case.steps else "the steps that were checked"
    device = case.environment.get("gpu") or case.environment.get("device")
    return steps + (f" on {'a CPU' if device == 'cpu' else device}" if device else "")


def _list_doubts(case: CaseResult) -> list[str]:
    """List the reasons why a pass does not prove that the case tracks its reference."""
    doubts = []
    if lacks_bands(case):
        doubts.append(f"its curves were not compared with {name_reference(case.reference_precision)}'s")
    if lacks_reference(case):
        doubts.append("it had no fp32 reference with which to compare its loss curve, gradients, data and settings")
    if any(x.is_whole_loss for x in case.not_checked):
        cause = "the noise between runs" if case.notes_of("noise") else "rounding alone"
        doubts.append(f"{cause} moves its loss too much for any step to be judged")
    if case.loss_gap is None and case.precision not in ("", "fp32", "tf32"):
        doubts.append("its loss gap was not measured")
    # A warning about the program's files says nothing about its training.
    warnings = [x for x in case.warnings if x.cause != "files" and not x.accepted]
    if accepted := list(dict.fromkeys(x.accepted for x in case.warnings if x.accepted)):
        doubts.append(f"it has {'accepted faults' if accepted[1:] else 'an accepted fault'} ({some(accepted)})")
    if causes := list(dict.fromkeys(x.cause for x in warnings if not _limits_evidence(x))):
        doubts.append(f"it has {'warnings' if causes[1:] else 'a warning'} ({', '.join(causes)})")
    if causes := list(dict.fromkeys(x.cause for x in warnings if _limits_evidence(x))):
        doubts.append(f"the evidence for that is weak ({', '.join(causes)})")
    return doubts


# A suite, and the whole run


def needing_attention(suite: SuiteResult) -> list[CaseResult]:
    """Return the failures, and then one error for each reason. A baseline problem is reported once, for the suite."""
    reported, errors = {suite.baseline_problem}, []
    for case in suite.cases:
        if case.outcome == "error" and not (case.reason and case.reason in reported):
            reported.add(case.reason)
            errors.append(case)
    return [case for case in suite.cases if case.outcome == "failed"] + errors


def passed_with_warnings(suite: SuiteResult) -> list[CaseResult]:
    """A case of `convcheck fix` is included, because it too has more to say than its conclusion."""
    return [case for case in suite.cases if case.outcome == "passed" and (case.warnings or case.fix)]


def passed_cleanly(suite: SuiteResult) -> list[CaseResult]:
    return [case for case in suite.cases if case.outcome == "passed" and not (case.warnings or case.fix)]


def overview(suite: SuiteResult) -> dict[str, list[str]]:
    """Return the columns of the suite's table, by heading. A column that would be empty is left out."""
    cases = suite.cases
    columns: dict[str, list[str]] = {
        "case": [case.name for case in cases],
        "outcome": [case.outcome for case in cases],
        "computed in": [case.ran_as for case in cases],
        "band used": [band_used(case) for case in cases],
        "loss gap": [loss_gap(case) for case in cases],
        "time": [] if suite.of_logs else [f"{case.seconds:.1f} s" for case in cases],
        "remarks": [_summarise(suite, case) for case in cases],
    }
    return {name: cells for name, cells in columns.items() if name in ("case", "outcome") or any(cells)}


def _summarise(suite: SuiteResult, case: CaseResult) -> str:
    if case.reason and case.reason == suite.baseline_problem:
        return "no usable baseline"
    lead, skips = headline(case), len(case.skipped_steps)
    parts = [lead if case.outcome == "skipped" else _shorten(lead, 120)]
    parts += [note.rstrip(".") for note in case.notes_of("identical", "chance", "twins", "xla", "seeds")]
    if skips:
        parts.append(f"{skips} skipped steps" if skips > 1 else "1 skipped step")
    if case.not_checked and case.outcome == "passed":
        parts.append(f"not checked: {', '.join(x.check for x in case.not_checked)}")
    parts = list(filter(None, parts))
    return "; ".join([*(part.removesuffix(".") for part in parts[:-1]), *parts[-1:]])


def _shorten(line: str, most: int) -> str:
    if len(line) <= most:
        return line
    return f"{line[: most - 3].rpartition(' ')[0] or line[: most - 4]} ..."


def footnotes(suite: SuiteResult) -> list[str]:
    """Return the notes under the suite's table. A note that several cases share appears once."""
    lines = [
        *map(describe_gpu, suite.cases),
        *(x for case in suite.cases for x in case.notes_of("noise", "kernels", "stopped")),
    ]
    if writers := [case.name for case in suite.cases if case.notes_of("files")]:
        lines.append(one_line(f"The runs of {some(writers, 3)} changed files. convcheck discarded those changes."))
    by_case = {
        case.name: [*case.notes_of("read", "unmatched", "closer", "excused"), *_describe_fp16_range(case)]
        for case in suite.cases
    }
    lines += [one_line(f"{name}: {' '.join(notes)}") for name, notes in by_case.items() if notes]
    if suite.fresh_baseline and any(case.outcome == "passed" for case in suite.cases):
        lines.append(FRESH_BASELINE)
    return list(dict.fromkeys(filter(None, lines)))


def _describe_fp16_range(case: CaseResult) -> list[str]:
    # These sizes leave out any operator that overflowed, so beside such a finding they would seem to deny it.
    if any(x.cause in ("non-finite", "scale-collapse", "precision-loss") for x in case.failures):
        return []
    sizes = {"activation": case.largest_activation, "gradient, with any loss scale,": case.largest_gradient}
    found = [f"largest fp16 {kind} is {float(f'{size:.3g}'):,g}" for kind, size in sizes.items() if size is not None]
    return [f"The {' and the '.join(found)}; fp16 overflows above 65,504."] if found else []


def describe_left_out(results: Results) -> str:
    return one_line(f"--max-ranks left out {len(results.left_out)} of the cases: {some(results.left_out, 4)}.")


def count_outcomes(results: Results) -> dict[str, str]:
    """Return a phrase such as "2 errors" for each outcome that occurs."""
    counts = {outcome: count for outcome in OUTCOMES if (count := results.count(outcome))}
    return {name: f"{count} {'errors' if name == 'error' and count > 1 else name}" for name, count in counts.items()}


def tally(results: Results) -> str:
    counts = ", ".join(count_outcomes(results).values()) or "no case was selected"
    if fixed := sum(map(has_proven_fix, results.cases)):
        counts += " with a fix" if fixed == len(results.cases) else f" ({fixed} passed with a fix)"
    if results.is_watching:
        return f"{counts} so far"
    return f"interrupted: {counts}" if results.interrupted else counts
