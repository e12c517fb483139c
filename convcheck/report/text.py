"""Verdicts in words, the same in every report."""

from __future__ import annotations

import re

from convcheck.core.causes import traits
from convcheck.core.findings import Finding, some, step_text
from convcheck.core.results import OUTCOMES, CaseResult, Results, SuiteResult
from convcheck.report import conclusion

# What XML cannot hold, what a terminal would obey, and what would reorder the text around it.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
FRESH = "No stored baseline is used, so a change since an earlier day cannot show."


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def clipped(text: str, most: int = 10_000) -> str:
    """Keeps both ends, since a log tells its cause last."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most // 2 * 2:,} characters left out] {text[-(most // 2) :]}"


def label(suite: str, case: str) -> str:
    return one_line(f"{suite}::{case}")


def title(finding: Finding) -> str:
    return one_line(finding.cause + (f" at {finding.unit} {step_text(finding.step)}" if finding.step else ""))


def no_bands(case: CaseResult) -> str:
    return "no bands are left" + (f" after step {case.banded_steps}" if case.banded_steps else "")


def _warning(case: CaseResult, finding: Finding) -> str:
    return f"warning: {no_bands(case) if finding.cause == 'no-bands' else title(finding)}"


def headline(case: CaseResult) -> str:
    """One line on why the case came out as it did. Empty for a plain pass."""
    if case.reason:
        return one_line(case.reason.partition("\n")[0])
    if not case.failures:
        warnings = sorted(case.warnings, key=lambda x: x.cause != "no-bands")
        return "; ".join(dict.fromkeys(_warning(case, x) for x in warnings))
    lead = title(case.failures[0])
    if case.outcome == "passed":
        behind = [f"also {', '.join(map(title, case.failures[1:]))}"] if case.failures[1:] else []
        gaps = [_warning(case, x) for x in case.warnings if x.cause == "ended-early" or traits(x.cause).unproven]
        return "; ".join([f"{lead}, as expected", *behind, *gaps])
    if case.expect and case.cause != "unexpected-pass":
        return f"{lead}, where {one_line(case.expect)} was expected"
    return lead


def sentence(case: CaseResult) -> str:
    return one_line(conclusion.sentence(case))


def further_warnings(case: CaseResult) -> list[Finding]:
    """Without the one that --strict has made the reason for an error."""
    return [x for x in case.warnings if not (x.seen and case.reason and case.reason.startswith(x.seen))]


def _together(findings: list[Finding]) -> str:
    """What each saw, and then their remedy, once."""
    messages = [x.message.split("\n") for x in findings]
    return " ".join(dict.fromkeys([*(lines[0] for lines in messages), *(x for lines in messages for x in lines[1:])]))


def details(case: CaseResult) -> list[str]:
    """The lines under the headline: one cause in full, with its echoes folded under it."""
    lines = case.reason.split("\n")[1:] if case.reason else []
    if case.outcome == "passed":
        lines.append(sentence(case))
    if case.failures:
        lines += case.failures[0].message.split("\n")
    lines += [f"Also {title(x)}: {x.message.partition(chr(10))[0]}" for x in case.failures[1:]]
    warnings = further_warnings(case)
    for name in dict.fromkeys(map(title, warnings)):
        lines.append(f"Warning, {name}: {_together([x for x in warnings if title(x) == name])}")
    if case.outcome != "passed" or case.failures:  # a pass has its gap in its sentence
        lines += filter(None, [conclusion.gap_in_full(case)])
    if case.outcome != "passed":
        lines += filter(None, [sentence(case)])
    lines += case.notes_of("history")
    if case.outcome in ("failed", "error") and case.reproduce:
        lines.append(f"Reproduce: {one_line(case.reproduce)}")
    return [printable(line) for line in lines]


def account(suite: str, case: CaseResult) -> str:
    first = f"{case.outcome.upper()} {label(suite, case.name)}  {headline(case)}".rstrip()
    return "\n".join([first, *(f"  {line}" for line in details(case))])


def ran_as(case: CaseResult) -> str:
    subject = "Matmuls and convolutions" if case.has_matmuls else "It has no matmul. Its other operators"
    return f"{subject} ran as {case.ran_as}." if case.ran_as else ""


def ran_on(case: CaseResult) -> str:
    facts, parts = case.environment, []
    if "gpu" in facts:
        names = {"driver": "driver", "cuda": "CUDA", "cudnn": "cuDNN"}
        versions = "".join(f", {name} {facts[key]}" for key, name in names.items() if key in facts)
        parts.append(f"GPU: {facts['gpu']}{versions}.")
    if "attention" in facts:
        parts.append(f"Attention kernel: {facts['attention']}.")
    return " ".join(parts)


def checks(case: CaseResult) -> list[str]:
    measured = {"the loss gap": case.loss_gap, "fp16's range": case.largest_activation}
    return case.checks + [name for name, figure in measured.items() if figure is not None]


def remarks(case: CaseResult) -> list[str]:
    """What ran, and what was not checked."""
    command = case.command and f"Command: {case.command}"
    checked = f"Checked: {', '.join(checks(case))}." if checks(case) else ""
    lines = list(filter(None, [command, checked, ran_as(case), ran_on(case)]))
    lines += [*case.notes, *(f"Not checked: {x.check} ({x.reason})." for x in case.not_checked)]
    return [one_line(line) for line in lines]


def needing_attention(suite: SuiteResult) -> list[CaseResult]:
    """Failures, then the first error of each reason. A missing baseline is told for the suite, not for its cases."""
    told, errors = {suite.baseline_problem}, []
    for case in suite.cases:
        if case.outcome == "error" and not (case.reason and case.reason in told):
            told.add(case.reason)
            errors.append(case)
    return [case for case in suite.cases if case.outcome == "failed"] + errors


def passed_with_warnings(suite: SuiteResult) -> list[CaseResult]:
    return [case for case in suite.cases if case.outcome == "passed" and case.warnings]


def share(used: float) -> str:
    """Of a band."""
    if used < 2:
        return f"{used:.0%}"
    return f"{used:.1f}x" if used < 9.95 else f"{used:.0f}x" if used < 1e5 else f"{used:.0e}x"


def band_used(case: CaseResult) -> str:
    return "" if case.band_used is None else share(case.band_used)


def _shortened(line: str, most: int) -> str:
    if len(line) <= most:
        return line
    return f"{line[: most - 3].rpartition(' ')[0] or line[: most - 4]} ..."


def in_brief(suite: SuiteResult, case: CaseResult) -> str:
    """For its row in a table."""
    if case.reason and case.reason == suite.baseline_problem:
        return "no usable baseline"
    lead, skips = headline(case), len(case.skipped_steps)
    parts = [lead if case.outcome == "skipped" else _shortened(lead, 120)]
    parts += [note.rstrip(".") for note in case.notes_of("identical", "chance", "twins", "xla", "seeds")]
    if skips:
        parts.append(f"{skips} skipped steps" if skips > 1 else "1 skipped step")
    if case.not_checked:
        parts.append(f"not checked: {', '.join(x.check for x in case.not_checked)}")
    said = list(filter(None, parts))
    return "; ".join([*(part.removesuffix(".") for part in said[:-1]), *said[-1:]])


def _fp16_range(case: CaseResult) -> list[str]:
    """Its notes, on the page and in JUnit, also give the places."""
    sizes = {"activation": case.largest_activation, "gradient": case.largest_gradient}
    told = " and ".join(f"{kind} {float(f'{size:.3g}'):,g}" for kind, size in sizes.items() if size is not None)
    return [f"Largest {told}, against fp16's limit of 65,504."] if told else []


def footnotes(suite: SuiteResult) -> list[str]:
    """The notes under its table. What many of its cases say alike is said once."""
    lines = [*map(ran_on, suite.cases), *(x for case in suite.cases for x in case.notes_of("kernels", "stopped"))]
    if writers := [case.name for case in suite.cases if case.notes_of("files")]:
        lines.append(one_line(f"Changes to files were discarded, in: {some(writers, 3)}."))
    own = {case.name: [*case.notes_of("read"), *_fp16_range(case)] for case in suite.cases}
    lines += [one_line(f"{name}: {' '.join(notes)}") for name, notes in own.items() if notes]
    if suite.fresh_baseline:
        lines.append(FRESH)
    return list(dict.fromkeys(filter(None, lines)))


def left_out(results: Results) -> str:
    return one_line(f"--max-ranks left out {len(results.left_out)} of the cases: {some(results.left_out, 4)}.")


def tally(results: Results) -> str:
    counts = [
        f"{count} {'errors' if outcome == 'error' and count > 1 else outcome}"
        for outcome in OUTCOMES
        if (count := results.count(outcome))
    ]
    return ("interrupted: " if results.interrupted else "") + (", ".join(counts) or "no case was selected")
