"""Any text, through a regular expression whose groups have the columns' names."""

from __future__ import annotations

import re
from functools import cache, partial

from convcheck.core.errors import UsageError
from convcheck.logs import names
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_EXPONENT = re.compile(r"(?<=\d)[eE][-+]?\d+\b")
_NOT_FINITE = re.compile(r"(?i)(?<![a-z])-?(nan|inf)(?![a-z])")


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        # Other languages name a group without the P.
        found = re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
    except re.error as error:
        raise UsageError(f"--pattern is no regular expression: {error}.") from None
    if not found.groupindex:
        raise UsageError(r"--pattern names no group. Try: 'step (?P<step>\d+).*loss (?P<loss>\S+)'")
    return found


def read(text: str, pattern: re.Pattern[str]) -> Table:
    found: dict[str, dict[int, str]] = {name: {} for name in pattern.groupindex}
    counters = names.best(found, "step") + names.best(found, "epoch")
    latest: dict[str, str] = {}
    for number, line in enumerate(_COLOUR.sub("", text).splitlines(), 1):
        groups = _groups(line, pattern)
        latest |= {name: groups[name] for name in counters if name in groups}
        # A held-out loss is often printed with no step, below the line that has one.
        for name, value in (latest | groups).items() if groups else ():
            found[name][number] = value.rstrip(",;:|)")
    if not any(found.values()):
        raise Unreadable("--pattern matches none of its lines.")
    mark = cells.decimal_mark(value for column in found.values() for value in column.values()) or "."
    return Table(
        {name: cache(partial(cells.column, name, list(x), list(x.values()), mark)) for name, x in found.items()}
    )


def _groups(line: str, pattern: re.Pattern[str]) -> dict[str, str]:
    r"""A pattern such as `[\d.]+` would pass over the very lines that matter most, so it is shown digits there."""
    shown = line
    if "nan" in line.lower() or "inf" in line.lower():
        shown = _NOT_FINITE.sub(lambda word: "0.0".ljust(len(word[0]), "0"), line)
    groups: dict[str, str] = {}
    for text in dict.fromkeys((line, shown)):
        for match in pattern.finditer(text):
            for name in filter(match.group, pattern.groupindex):
                exponent = _EXPONENT.match(line, match.end(name))  # it would cut that off, too
                groups[name] = line[match.start(name) : exponent.end() if exponent else match.end(name)]
    return groups
