"""Parses numbers as programs print them and spreadsheets save them: `tensor(2.5)`, `1.234,5`, `#NUM!` and so on."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import polars as pl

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


def parse_number(cell: str, mark: str = ".") -> float | None:
    """Return None for an empty cell, and raise ValueError for a cell that is not a number."""
    text = cell.strip().lower()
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


@lru_cache(maxsize=4096)  # the search for a header asks about each cell many times
def is_number(cell: str) -> bool:
    for mark in ".,":
        try:
            return parse_number(cell, mark) is not None
        except ValueError:
            continue
    return False


class ColumnParser:
    """Parses a column block by block, and keeps only its numbers. `row` is the word for a row in errors."""

    def __init__(self, name: str, row: str = "Line") -> None:
        self._name, self._row = name, row
        self._rows, self._values = array("i"), array("d")
        self.problem: str | None = None

    def add(self, rows: np.ndarray, cells: pl.Series, mark: str = ".") -> None:
        """`cells` holds text, or null for an empty cell. `mark` is the decimal mark."""
        if self.problem:
            return
        numbers = cells.cast(pl.Float64, strict=False)
        if mark == ",":
            plain = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
            numbers = plain.set(cells.str.contains(".", literal=True).fill_null(False), None)
        values, filled = numbers.to_numpy(writable=True), numbers.is_not_null().to_numpy(writable=True)
        for at in (numbers.is_null() & (cells != "")).arg_true().to_list():
            try:
                if (value := parse_number(cells[at], mark)) is not None:
                    values[at], filled[at] = value, True
            except ValueError:
                hint = f", if the decimal mark is {mark!r} as elsewhere" if is_number(cells[at]) else ""
                self.problem = f"{self._row} {rows[at]} has {cells[at][:40]!r} under {self._name}, not a number{hint}."
                return
        self._rows.frombytes(rows[filled].astype(np.int32).tobytes())
        self._values.frombytes(values[filled].tobytes())

    def column(self) -> Column:
        """Raise for a cell that is not a number only now, so that a column that is not judged may hold anything."""
        if self.problem:
            raise Unreadable(self.problem)
        return Column(np.asarray(self._rows), np.asarray(self._values))
