"""CSV, TSV and columns set apart by spaces."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from convcheck.logs import names
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells, layouts

_DELIMITERS = ("\t", ";", ",", "|", " ")
_SAMPLE = 2000
"""The header is looked for in so many lines."""
_NO_TABLE = (
    "No table was found in it. For any other text, name the parts of a line: "
    r"--pattern 'step (?P<step>\d+).*loss (?P<loss>\S+)'"
)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    """Counted from 1. It is 0 for a file that has none."""
    names: list[str]


def read(text: str, stem: str, named: list[str]) -> list[Table]:
    lines = re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")
    try:
        header = _header(lines[:_SAMPLE], named)
        numbers, rows, skipped = _rows(lines, header)
    except csv.Error as error:
        raise Unreadable(f"It is damaged as a table: {error}.") from None
    titles = _titles(header.names, stem, named)
    judged = [at for at, title in enumerate(titles) if _is_known(title, named)]
    mark = _mark([row[at] for row in rows[:_SAMPLE] + rows[-_SAMPLE:] for at in judged], header.delimiter)

    def column(at: int) -> cells.Column:
        if (title := titles[at]) in titles[:at]:
            raise Unreadable(f"Two columns are named {title}. Rename one.")
        return cells.column(title, numbers, [row[at] for row in rows], mark)

    columns = {title: cache(partial(column, at)) for at, title in enumerate(titles) if title}
    notes = (
        [f"Left out {len(skipped):,} lines that are no rows of its table, from line {skipped[0]}."] if skipped else []
    )
    labels = {title: [row[at].strip() for row in rows] for at, title in enumerate(titles) if layouts.is_label(title)}
    return layouts.runs_of(Table(dict(columns), notes=notes), numbers, labels)


def _split(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":
        return enumerate(map(str.split, lines), 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader)


def _is_known(name: str, named: list[str]) -> bool:
    name = layouts.without_run(name)
    return bool(names.role_of(name)) or any(names.words(name) == names.words(x) for x in named)


def _header(lines: list[str], named: list[str]) -> _Header:
    """The line that names the most columns of numbers below it. A title, or a line of prose, names none."""
    found: list[tuple[tuple[int, int], _Header]] = []
    is_known = cache(partial(_is_known, named=named))
    for delimiter in _DELIMITERS:
        rows = [(line, row) for line, row in _split([x.lstrip("#") for x in lines], delimiter) if any(row)]
        for at, (line, row) in enumerate(rows):
            is_first = at == 0 and not lines[line - 1].startswith("#")
            if (is_first and len(row) > 1) or any(is_known(x) for x in row if not x[:1].isdigit()):
                numeric = _heads_numbers(row, [x for _, x in rows[at + 1 : at + 30]], delimiter)
                score = sum(map(is_known, numeric)), len(numeric)
                if score[0] or (is_first and numeric):
                    found.append((score, _Header(delimiter, line, [x.strip() for x in row])))
    if found:
        return max(found, key=lambda x: x[0])[1]
    return _headless([x for x in lines if x.strip() and not x.startswith("#")])


def _heads_numbers(row: list[str], below: list[list[str]], delimiter: str) -> list[str]:
    if any(map(cells.is_number, row)):
        return []
    # A program may end its rows with a delimiter, and not its header; or the other way round.
    fitting = [x for x in below if len(x) == len(row) or (abs(len(x) - len(row)) == 1 and not (x[-1] and row[-1]))]
    if delimiter == " ":  # prose has spaces too
        fitting = [x for x in fitting if 2 * sum(map(cells.is_number, x)) > len(x)]
    if 3 * len(fitting) < len(below):
        return []
    return [name for name, *under in zip(row, *fitting, strict=False) if name and any(map(cells.is_number, under))]


def _headless(lines: list[str]) -> _Header:
    """torchtitan's loss files: a step and a loss on each line."""
    for delimiter in _DELIMITERS:
        rows = [row for _, row in _split(lines, delimiter)]
        if rows and all(map(cells.is_number, (cell for row in rows for cell in row))):
            if all(len(row) == 2 and row[0].isdigit() for row in rows):
                return _Header(delimiter, 0, ["step", "loss"])
            if len(rows[0]) > 1:
                raise Unreadable("Its columns have no names. Add a first line that names them, such as step and loss.")
    raise Unreadable(_NO_TABLE)


def _rows(lines: list[str], header: _Header) -> tuple[list[int], list[list[str]], list[int]]:
    """The numbers of the lines that are rows; those rows; and the numbers of other lines that hold something."""
    width = len(header.names)
    counter = next((header.names.index(x) for role in ("step", "epoch") for x in names.best(header.names, role)), None)
    numbers, rows, skipped = [], [], []
    for line, row in _split(lines[header.line :], header.delimiter):
        line += header.line
        if len(row) == width and counter is not None and row[counter].isdigit():
            pass
        elif not any(map(str.strip, row)) or row[0].startswith("#") or [x.strip() for x in row] == header.names:
            continue
        elif _is_no_row(row, counter, is_last=line == len(lines), width=width):
            skipped.append(line)
            continue
        elif any(map(str.strip, row[width:])):
            raise Unreadable(f"Line {line} has {len(row)} cells, and the header in line {header.line} has {width}.")
        numbers.append(line)
        rows.append(row if len(row) == width else (row + [""] * width)[:width])
    return numbers, rows, skipped


def _is_no_row(row: list[str], counter: int | None, is_last: bool, width: int) -> bool:
    """Prose, a line of totals or of units, or the line that a kill cut short."""
    if is_last and len(row) < width:
        return True
    if counter is None:
        return not any(map(cells.is_number, row))
    return counter >= len(row) or not (cells.is_number(row[counter]) or (not row[counter] and len(row) == width))


def _titles(header: list[str], stem: str, named: list[str]) -> list[str]:
    if header == ["Wall time", "Step", "Value"] and "Value" not in named:  # TensorBoard's download
        return [*header[:2], stem.rpartition("tag-")[2] if names.role_of(stem.rpartition("tag-")[2]) else "Value"]
    return header


def _mark(sample: list[str], delimiter: str) -> str:
    if mark := cells.decimal_mark(sample):
        return mark
    commas, points = ([cell for cell in sample if x in cell] for x in ",.")
    if delimiter == ";" and commas:
        return ","
    if len(commas) > len(points):
        raise Unreadable(f"{commas[0]} may have a decimal comma or a thousands separator. Save it with decimal points.")
    return "."
