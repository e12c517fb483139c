"""Parses numbers as programs print them and spreadsheets save them: `tensor(2.5)`, `1.234,5`, `#NUM!` and so on."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from convcheck.logs.model import Column, Unreadable

_EMPTY = {"", "-", "--", "–", "—", "none", "null", "na", "n/a", "#n/a", "<na>", "no log"}  # noqa: RUF001
_NOT_FINITE = {"#num!": math.nan, "-nan(ind)": math.nan, "∞": math.inf, "-∞": -math.inf}
_WRAPPED = re.compile(r"(?:tensor|array|np\.float\d+)\(\[?([^,\])]+).*|\[([^,]+)\]|=\"(.*)\"")
_TIDY = str.maketrans({"\u2212": "-", **dict.fromkeys(" '\u00a0\u2009\u202f\u2019\u200b")})
_MAY_BE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_SEPARATOR = re.compile(r"[-+]?(\d[\d.,]*)?([.,])\d+([eE][-+]?\d+)?")


def find_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first number that is not ambiguous in the way that 1,234 is."""
    for cell in cells:
        match = _WITH_SEPARATOR.fullmatch(cell.translate(_TIDY))
        if match and not _MAY_BE_GROUPED.fullmatch(match[0]) and match[0].count(match[2]) == 1:
            return match[2]
    return None


def parse_number(cell: object, mark: str = ".") -> float | None:
    """Return None for an empty cell, and raise ValueError for a cell that is not a number."""
    if cell is None or isinstance(cell, int | float):
        return None if cell is None else float(cell)
    if isinstance(cell, list) and len(cell) == 1:
        return parse_number(cell[0], mark)
    text = str(cell).strip().lower()
    if text in _EMPTY:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0]
    text = text.translate(_TIDY)
    if text in _NOT_FINITE:
        return _NOT_FINITE[text]
    group = "," if mark == "." else "."
    if group in text and not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?", text):
        raise ValueError(text)
    return float(text.replace(group, "").replace(",", "."))


def is_number(cell: str) -> bool:
    for mark in ".,":
        try:
            return parse_number(cell, mark) is not None
        except ValueError:
            continue
    return False


def parse_column(
    name: str, lines: Sequence[int], cells: Sequence[object], mark: str = ".", row: str = "Line"
) -> Column:
    """Parse the cells that are not empty. `mark` is the decimal mark, and `row` is the word for a row in errors."""
    if mark == ".":
        try:  # a fast path, which is enough for a file that a program wrote
            filled = [at for at, cell in enumerate(cells) if cell != "" and cell is not None]
            values = np.array([float(cells[at]) for at in filled])  # type: ignore[arg-type]
            return Column(np.asarray(lines, float)[filled], values)
        except (ValueError, TypeError, OverflowError):
            pass
    found = {}
    for line, cell in zip(lines, cells, strict=True):
        try:
            if (value := parse_number(cell, mark)) is not None:
                found[line] = value
        except (ValueError, OverflowError):
            hint = f", if the decimal mark is {mark!r} as elsewhere" if is_number(str(cell)) else ""
            raise Unreadable(f"{row} {line} has {str(cell)[:40]!r} under {name}, not a number{hint}.") from None
    return Column(np.array(list(found), float), np.array(list(found.values()), float))
