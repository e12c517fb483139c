"""Reads free text with the regular expression of --pattern, whose named groups are the columns."""

from __future__ import annotations

import re

import numpy as np
import polars as pl

from convcheck.core.errors import UsageError
from convcheck.logs.column_names import find_best
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells, layouts
from convcheck.logs.readers.console import TERMINAL_CODES
from convcheck.logs.readers.console_ending import find_ending
from convcheck.logs.readers.text import Text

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


def read(text: Text, pattern: re.Pattern[str], named: list[str]) -> list[Table]:
    builder = layouts.TableBuilder(named)
    counters = find_best(pattern.groupindex, "step") + find_best(pattern.groupindex, "epoch")
    latest: dict[str, str] = {}
    mark, count, last_line = None, 0, 0
    for first, block in text.blocks():
        found: dict[str, dict[int, str]] = {name: {} for name in pattern.groupindex}
        for number, line in enumerate(TERMINAL_CODES.sub("", block).split("\n"), first):
            if groups := _match_line(line, pattern):
                count, last_line = count + 1, number
                latest |= {name: groups[name] for name in counters if name in groups}
                # A held-out loss is often printed with no step, below the line that has one.
                for name, value in (latest | groups).items():
                    found[name][number] = value.rstrip(",;:|)")
        mark = mark or cells.find_decimal_mark(value for column in found.values() for value in column.values())
        for name in filter(builder.needs, found):
            column = found[name]
            builder.add(
                name, np.array(list(column), int), pl.Series(list(column.values()), dtype=pl.String), mark or "."
            )
    if not count:
        raise Unreadable("--pattern matches no line of the file.")
    return builder.build(count, [], find_ending(text, last_line))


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
