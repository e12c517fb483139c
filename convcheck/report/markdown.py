"""summary.md, and a refresh's comparison: Markdown for a job summary or a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterator

from convcheck.baseline.change import Change
from convcheck.core.results import Results
from convcheck.report import conclusion, text

MOST_BYTES = 1_000_000  # GitHub drops a job summary of over 1 MiB
_CUT = "\nThe rest does not fit here. It is in report.html.\n"


def escaped(words: str) -> str:
    # Character references, since a backslash does not stop GitHub from making a link or a mention.
    special = r"[\\`*\[\]<>|&~#@$!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    line = re.sub(special, lambda found: f"&#{ord(found[0])};", text.one_line(words))
    # At the start of a paragraph, these would begin a list, a rule or a code block.
    return re.sub(r"^[-+ ]|^\d(?=\d*[.)](?: |$))", lambda found: f"&#{ord(found[0])};", line)


def _fenced(block: str) -> str:
    block = text.clipped(text.printable(block))  # or one long log would take the room of all that follows
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
    return f"{fence}text\n{block}\n{fence}\n\n"


def _row(*cells: str) -> str:
    return f"| {' | '.join(escaped(text.clipped(cell, 1000)) for cell in cells)} |\n"


def _head(*cells: str) -> str:
    return _row(*cells) + "|---" * len(cells) + "|\n"


def summary(results: Results, most_bytes: int = MOST_BYTES) -> str:
    kept: list[str] = []
    room = most_bytes - len(_CUT)
    for part in _parts(results):
        room -= len(part.encode())
        if room < 0:
            return "".join(kept) + _CUT if most_bytes >= len(_CUT) else ""
        kept.append(part)
    return "".join(kept)


def _parts(results: Results) -> Iterator[str]:
    yield f"## convcheck: {text.tally(results)}\n\nOn {escaped(results.device)}, in {results.seconds:.0f} s.\n\n"
    yield from (f"{escaped(notice)}\n\n" for notice in results.notices)
    if results.left_out:
        yield f"{escaped(text.left_out(results))}\n\n"
    yield from map(_fenced, results.problems)
    for suite in results.suites:
        if suite.baseline_problem:
            yield _fenced(suite.baseline_problem)
        for case in [*text.needing_attention(suite), *text.passed_with_warnings(suite)]:
            yield _fenced(text.account(suite.name, case))
    for suite in results.suites:
        yield f"### {escaped(suite.name)}\n\n" + "".join(f"{escaped(note)}\n\n" for note in text.footnotes(suite))
        yield _head("Case", "Outcome", "Ran as", "Band used", "Loss gap", "Seconds", "Remarks")
        for case in suite.cases:
            figures = text.band_used(case), conclusion.gap(case), f"{case.seconds:.1f}"
            yield _row(case.name, case.outcome, case.ran_as, *figures, text.in_brief(suite, case))
        yield "\n"
        for case in (x for x in suite.cases if x.outcome == "passed" and not x.warnings):
            yield f"Case {escaped(text.clipped(f'{case.name}: {text.sentence(case)}'))}\n\n"


def change(suite: str, change: Change) -> str:
    remarks = "".join(f"- {escaped(remark)}\n" for remark in change.remarks)
    table = _head("", "Old", "New") + "".join(_row(*row) for row in change.rows)
    return f"### {escaped(suite)}\n\n{remarks}\n{table}\n"
