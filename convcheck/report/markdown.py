"""Renders Markdown for a job summary or a pull request: summary.md, and the comparison that a refresh writes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from convcheck.baseline.change import Change
from convcheck.core.results import Results
from convcheck.report import text

MAX_BYTES = 1_000_000  # GitHub drops a job summary of over 1 MiB
_CUT = "\nThe rest does not fit here. It is in report.html.\n"


def escaped(words: str) -> str:
    # Use HTML character references, since a backslash does not stop GitHub from making a link or a mention.
    special = r"[\\`*\[\]<>|&~#@$!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    line = re.sub(special, lambda found: f"&#{ord(found[0])};", text.one_line(words))
    # At the start of a paragraph, these would begin a list, a rule or a code block.
    return re.sub(r"^[-+ ]|^\d(?=\d*[.)](?: |$))", lambda found: f"&#{ord(found[0])};", line)


def _fenced(block: str) -> str:
    block = text.clipped(text.printable(block))  # so that one long log leaves room for the rest
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
    return f"{fence}text\n{block}\n{fence}\n\n"


def _row(*cells: str) -> str:
    return f"| {' | '.join(escaped(text.clipped(cell, 1000)) for cell in cells)} |\n"


def _head(*cells: str) -> str:
    return _row(*cells) + "|---" * len(cells) + "|\n"


def summary(results: Results, max_bytes: int = MAX_BYTES) -> str:
    """Render as much as fits. Failures come first, so they are the last thing to be cut."""
    kept: list[str] = []
    room = max_bytes - len(_CUT)
    parts = list(_render_parts(results))
    definitions = text.define_terms(parts, of_logs=any(suite.of_logs for suite in results.suites))
    for part in [*parts, *(f"{escaped(definition)}\n\n" for definition in definitions)]:
        room -= len(part.encode())
        if room < 0:
            return "".join(kept) + _CUT if max_bytes >= len(_CUT) else ""
        kept.append(part)
    return "".join(kept)


def _render_parts(results: Results) -> Iterator[str]:
    yield f"## convcheck: {text.tally(results)}\n\nOn {escaped(results.device)}, in {results.seconds:.0f} s.\n\n"
    for words, _, log in (notice.partition("\n") for notice in results.notices):
        yield f"{escaped(words)}\n\n" + (_fenced(log) if log else "")
    if results.left_out:
        yield f"{escaped(text.describe_left_out(results))}\n\n"
    yield from map(_fenced, results.problems)
    for suite in results.suites:
        if suite.baseline_problem:
            yield _fenced(suite.baseline_problem)
        for case in [*text.needing_attention(suite), *text.passed_with_warnings(suite)]:
            yield _fenced(text.describe_case(suite.name, case))
    for suite in results.suites:
        yield f"### {escaped(suite.name)}\n\n" + "".join(f"{escaped(note)}\n\n" for note in text.footnotes(suite))
        columns = text.overview(suite)
        yield _head(*map(str.capitalize, columns))
        yield from map(_row, *columns.values())
        yield "\n"
        for case in text.passed_cleanly(suite):
            yield f"Case {escaped(text.clipped(f'{case.name}: {text.conclude(case)}'))}\n\n"


def change(suite: str, change: Change) -> str:
    remarks = "".join(f"- {escaped(remark)}\n" for remark in change.remarks)
    table = _head("", "Old", "New") + "".join(_row(*row) for row in change.rows)
    return f"### {escaped(suite)}\n\n{remarks}\n{table}\n"
