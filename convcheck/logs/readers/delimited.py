"""Reads CSV, TSV and space-separated columns, and ignores the titles, comments and totals around the table."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from convcheck.logs.column_names import find_best, find_role, split_words
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells, layouts

_DELIMITERS = ("\t", ";", ",", "|", " ")
_SAMPLE_LINES = 2000
"""The header must be within this many lines from the top."""
_NO_TABLE = (
    "The file holds no table. To read free text, describe its lines with "
    r"--pattern 'step (?P<step>\d+).*loss (?P<loss>\S+)'"
)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    """The line number, counted from 1, or 0 if the file has no header."""
    names: list[str]


def read(text: str, stem: str, named: list[str]) -> list[Table]:
    lines = re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")
    try:
        header = _find_header(lines[:_SAMPLE_LINES], named)
        numbers, rows, skipped = _read_rows(lines, header)
    except csv.Error as error:
        raise Unreadable(f"The table is damaged: {error}.") from None
    titles = _name_columns(header.names, stem, named)
    judged = [at for at, title in enumerate(titles) if _is_known(title, named)]
    mark = _choose_decimal_mark(
        [row[at] for row in rows[:_SAMPLE_LINES] + rows[-_SAMPLE_LINES:] for at in judged], header.delimiter
    )

    def column(at: int) -> cells.Column:
        if (title := titles[at]) in titles[:at]:
            raise Unreadable(f"Two columns are named {title}. Rename one.")
        return cells.parse_column(title, numbers, [row[at] for row in rows], mark)

    columns = {title: cache(partial(column, at)) for at, title in enumerate(titles) if title}
    notes = (
        [f"Ignored {len(skipped):,} lines that are not table rows, starting at line {skipped[0]}."] if skipped else []
    )
    labels = {title: [row[at].strip() for row in rows] for at, title in enumerate(titles) if layouts.is_label(title)}
    return layouts.split_runs(Table(dict(columns), notes=notes), numbers, labels)


def _split(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":
        return enumerate(map(str.split, lines), 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader)


def _is_known(name: str, named: list[str]) -> bool:
    name = layouts.strip_run_name(name)
    return bool(find_role(name)) or any(split_words(name) == split_words(x) for x in named)


def _find_header(lines: list[str], named: list[str]) -> _Header:
    """Choose the line and delimiter that give the most column names with numbers below them. Prose gives none."""
    found: list[tuple[tuple[int, int], _Header]] = []
    is_known = cache(partial(_is_known, named=named))
    for delimiter in _DELIMITERS:
        rows = [(line, row) for line, row in _split([x.lstrip("#") for x in lines], delimiter) if any(row)]
        for at, (line, row) in enumerate(rows):
            is_first = at == 0 and not lines[line - 1].startswith("#")
            if (is_first and len(row) > 1) or any(is_known(x) for x in row if not x[:1].isdigit()):
                numeric = _find_numeric_columns(row, [x for _, x in rows[at + 1 : at + 30]], delimiter)
                score = sum(map(is_known, numeric)), len(numeric)
                if score[0] or (is_first and numeric):
                    found.append((score, _Header(delimiter, line, [x.strip() for x in row])))
    if found:
        return max(found, key=lambda x: x[0])[1]
    return _assume_header([x for x in lines if x.strip() and not x.startswith("#")])


def _find_numeric_columns(row: list[str], below: list[list[str]], delimiter: str) -> list[str]:
    """Return the names in `row` that have numbers below them."""
    if any(map(cells.is_number, row)):
        return []
    # Allow a trailing delimiter on only the rows, or on only the header.
    fitting = [x for x in below if len(x) == len(row) or (abs(len(x) - len(row)) == 1 and not (x[-1] and row[-1]))]
    if delimiter == " ":  # prose also splits at spaces, so require rows that are mostly numbers
        fitting = [x for x in fitting if 2 * sum(map(cells.is_number, x)) > len(x)]
    if 3 * len(fitting) < len(below):
        return []
    return [name for name, *under in zip(row, *fitting, strict=False) if name and any(map(cells.is_number, under))]


def _assume_header(lines: list[str]) -> _Header:
    """Accept a file with no header if each line has a step and a loss, as torchtitan's loss files do."""
    for delimiter in _DELIMITERS:
        rows = [row for _, row in _split(lines, delimiter)]
        if rows and all(map(cells.is_number, (cell for row in rows for cell in row))):
            if all(len(row) == 2 and row[0].isdigit() for row in rows):
                return _Header(delimiter, 0, ["step", "loss"])
            if len(rows[0]) > 1:
                raise Unreadable("The columns have no names. Add a first line that names them, such as step and loss.")
    raise Unreadable(_NO_TABLE)


def _read_rows(lines: list[str], header: _Header) -> tuple[list[int], list[list[str]], list[int]]:
    """Return the line numbers of the table's rows, the rows, and the line numbers of ignored text."""
    width = len(header.names)
    counter = next((header.names.index(x) for role in ("step", "epoch") for x in find_best(header.names, role)), None)
    numbers, rows, skipped = [], [], []
    for line, row in _split(lines[header.line :], header.delimiter):
        line += header.line
        if len(row) == width and counter is not None and row[counter].isdigit():
            pass  # the usual case, which needs none of the slower tests below
        elif not any(map(str.strip, row)) or row[0].startswith("#") or [x.strip() for x in row] == header.names:
            continue
        elif _is_outside_table(row, counter, is_last=line == len(lines), width=width):
            skipped.append(line)
            continue
        elif any(map(str.strip, row[width:])):
            raise Unreadable(f"Line {line} has {len(row)} cells, and the header in line {header.line} has {width}.")
        numbers.append(line)
        rows.append(row if len(row) == width else (row + [""] * width)[:width])
    return numbers, rows, skipped


def _is_outside_table(row: list[str], counter: int | None, is_last: bool, width: int) -> bool:
    """Recognise prose, a line of totals or units, and a last line that was cut short when the run was killed."""
    if is_last and len(row) < width:
        return True
    if counter is None:
        return not any(map(cells.is_number, row))
    return counter >= len(row) or not (cells.is_number(row[counter]) or (not row[counter] and len(row) == width))


def _name_columns(header: list[str], stem: str, named: list[str]) -> list[str]:
    if header == ["Wall time", "Step", "Value"] and "Value" not in named:  # a CSV downloaded from TensorBoard
        return [*header[:2], stem.rpartition("tag-")[2] if find_role(stem.rpartition("tag-")[2]) else "Value"]
    return header


def _choose_decimal_mark(sample: list[str], delimiter: str) -> str:
    if mark := cells.find_decimal_mark(sample):
        return mark
    commas, points = ([cell for cell in sample if x in cell] for x in ",.")
    if delimiter == ";" and commas:
        return ","
    if len(commas) > len(points):
        raise Unreadable(f"{commas[0]} may have a decimal comma or a thousands separator. Save it with decimal points.")
    return "."
