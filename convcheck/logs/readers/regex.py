"""Reads free text with the regular expression of --pattern, whose named groups are the columns."""

from __future__ import annotations

import re
from functools import cache, partial

from convcheck.core.errors import UsageError
from convcheck.logs.column_names import find_best
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_EXPONENT = re.compile(r"(?<=\d)[eE][-+]?\d+\b")
_NOT_FINITE = re.compile(r"(?i)(?<![a-z])-?(nan|inf)(?![a-z])")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        # Also accept `(?<name>...)`, the syntax for a named group in other languages.
        found = re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
    except re.error as error:
        raise UsageError(f"--pattern is not a valid regular expression: {error}.") from None
    if not found.groupindex:
        raise UsageError(r"--pattern has no named group. Try: 'step (?P<step>\d+).*loss (?P<loss>\S+)'")
    return found


def read(text: str, pattern: re.Pattern[str]) -> Table:
    found: dict[str, dict[int, str]] = {name: {} for name in pattern.groupindex}
    counters = find_best(found, "step") + find_best(found, "epoch")
    latest: dict[str, str] = {}
    for number, line in enumerate(_COLOUR.sub("", text).splitlines(), 1):
        groups = _match_line(line, pattern)
        latest |= {name: groups[name] for name in counters if name in groups}
        # A held-out loss is often printed with no step, below the line that has one.
        for name, value in (latest | groups).items() if groups else ():
            found[name][number] = value.rstrip(",;:|)")
    if not any(found.values()):
        raise Unreadable("--pattern matches no line of the file.")
    mark = cells.find_decimal_mark(value for column in found.values() for value in column.values()) or "."
    return Table(
        {name: cache(partial(cells.parse_column, name, list(x), list(x.values()), mark)) for name, x in found.items()}
    )


def _match_line(line: str, pattern: re.Pattern[str]) -> dict[str, str]:
    r"""Match a line. `[\d.]+` would miss "nan" and "inf", so a copy with digits in their place is matched too."""
    with_digits = line
    if "nan" in line.lower() or "inf" in line.lower():
        with_digits = _NOT_FINITE.sub(lambda word: "0.0".ljust(len(word[0]), "0"), line)
    groups: dict[str, str] = {}
    for text in dict.fromkeys((line, with_digits)):
        for match in pattern.finditer(text):
            for name in filter(match.group, pattern.groupindex):
                exponent = _EXPONENT.match(line, match.end(name))  # `[\d.]+` would also cut off "e-05"
                groups[name] = line[match.start(name) : exponent.end() if exponent else match.end(name)]
    return groups
