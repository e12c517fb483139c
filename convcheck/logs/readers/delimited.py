"""Reads CSV, TSV and space-separated columns, and ignores the titles, comments and totals around the table."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import polars as pl

from convcheck.logs.column_names import find_best, find_role
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import cells, layouts
from convcheck.logs.readers.console_ending import find_ending
from convcheck.logs.readers.text import Text

_DELIMITERS = ("\t", ";", ",", "|", " ")
_MAX_TITLE_LINES = 10
_DECIMAL_SAMPLE = 2000
"""The decimal mark is decided from this many rows."""


@dataclass(frozen=True)
class Header:
    delimiter: str
    line: int
    """The line number, counted from 1, or 0 if the file has no header."""
    names: list[str]

    def opens_file(self, named: list[str]) -> bool:
        # A single name proves nothing: any line of console output is one, if a bare number follows it.
        is_at_top = 0 < self.line <= _MAX_TITLE_LINES and len(self.names) > 1
        return is_at_top and any(layouts.is_known(name, named) for name in self.names)


def read(text: Text, header: Header, named: list[str]) -> list[Table]:
    titles, builder = _name_columns(header.names, text.path.stem, named), layouts.TableBuilder(named)
    needed = {title: str(titles.index(title)) for title in titles if title and builder.needs(title)}
    for title in (title for title in needed if titles.count(title) > 1):
        builder.parsers[title].problem = f"Two columns are named {title}. Rename one."
    judged = [key for title, key in needed.items() if layouts.is_known(title, named)]
    skipped: list[int] = []
    mark, count, last_line = "", 0, 0
    for first, block in text.blocks():
        rows = _read_rows(block, first, header, skipped)
        if not mark:
            sample = [cell for row in rows.head(_DECIMAL_SAMPLE).select(judged).rows() for cell in row]
            mark = _choose_decimal_mark(sample, header.delimiter)
        for title, key in needed.items():
            builder.add(title, rows["line"].to_numpy(), rows[key], mark)
        count += len(rows)
        last_line = rows["line"][-1] if len(rows) else last_line
    if not skipped:
        return builder.build(count, [])
    ignored = f"Ignored {len(skipped):,} lines that are not table rows, starting at line {min(skipped)}."
    return builder.build(count, [ignored], find_ending(text, last_line))


def _read_rows(block: str, first: int, header: Header, skipped: list[int]) -> pl.DataFrame:
    """Return a block's rows as text, with their line numbers. Other lines are added to `skipped`."""
    width, delimiter = len(header.names), header.delimiter
    if header.line >= first:
        block, first = "".join(block.split("\n", header.line - first + 1)[header.line - first + 1 :]), header.line + 1
    if delimiter == " ":
        block, delimiter = "\n".join("\t".join(line.split()) for line in block.split("\n")), "\t"
    keys = [str(at) for at in range(width + 1)]  # the extra column shows a row that has too many cells
    try:
        source = f"{delimiter.join(keys)}\n{block}".encode()
        rows = pl.read_csv(source, separator=delimiter, infer_schema=False, truncate_ragged_lines=True)
    except pl.exceptions.PolarsError as error:
        raise Unreadable(f"The table is damaged: {str(error).splitlines()[0][:200]}") from None
    rows = rows.select(pl.all().fill_null("").str.strip_chars(' \t"')).with_row_index("line", first)
    last_line = block.rpartition("\n")[2]
    if last_line and last_line.count(delimiter) < width - 1:  # the run was killed while it wrote this line
        skipped.append(rows["line"][-1])
        rows = rows.head(-1)

    counter = next((header.names.index(x) for role in ("step", "epoch") for x in find_best(header.names, role)), None)
    has_number = pl.col(keys if counter is None else keys[counter]).cast(pl.Float64, strict=False).is_not_null()
    is_usual = pl.any_horizontal(has_number) & (pl.col(keys[-1]) == "") & ~pl.col("0").str.starts_with("#")
    dropped = []
    for line, *row in rows.filter(~is_usual).iter_rows():
        if not any(row) or row[0].startswith("#") or row[:width] == header.names:
            dropped.append(line)
        elif not any(map(cells.is_number, row if counter is None or not row[counter] else [row[counter]])):
            dropped.append(line)  # prose, or a line of totals or units
            skipped.append(line)
        elif row[width]:
            raise Unreadable(f"Line {line} has more cells than the {width} of the header in line {header.line}.")
    return rows.filter(~pl.col("line").is_in(dropped)) if dropped else rows


def find_header(text: Text, named: list[str]) -> Header | None:
    """Choose the line and delimiter that give the most column names with numbers below them. Prose gives none."""
    found: list[tuple[tuple[int, int], Header]] = []
    lines, is_known = text.sample, cache(partial(layouts.is_known, named=named))
    for delimiter in _DELIMITERS:
        rows = [(line, row) for line, row in _split([x.lstrip("#") for x in lines], delimiter) if any(row)]
        for at, (line, row) in enumerate(rows):
            is_first = at == 0 and not lines[line - 1].startswith("#")
            if (is_first and len(row) > 1) or any(is_known(x) for x in row if not x[:1].isdigit()):
                numeric = _find_numeric_columns(row, [x for _, x in rows[at + 1 : at + 30]], delimiter)
                score = sum(map(is_known, numeric)), len(numeric)
                if score[0] or (is_first and numeric):
                    found.append((score, Header(delimiter, line, [x.strip() for x in row])))
    if found:
        return max(found, key=lambda x: x[0])[1]
    return _assume_header([x for x in lines if x.strip() and not x.startswith("#")])


def _split(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":
        yield from enumerate(map(str.split, lines), 1)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # prose with a quote that is never closed
        yield from ((reader.line_num, row) for row in reader)


def _find_numeric_columns(row: list[str], below: list[list[str]], delimiter: str) -> list[str]:
    """Return the names in `row` that have numbers below them."""
    if any(map(cells.is_number, row)):
        return []
    # Allow a trailing delimiter on only the rows, or on only the header.
    fitting = [x for x in below if len(x) == len(row) or (abs(len(x) - len(row)) == 1 and not (x[-1] and row[-1]))]
    if delimiter == " ":  # prose also splits at spaces, so require rows that are mostly numbers
        fitting = [x for x in fitting if 2 * sum(map(cells.is_number, x)) > len(x)]
        if find_best(row[:1], "step") or find_best(row[:1], "epoch"):  # and that are not another table's
            fitting = [x for x in fitting if cells.is_number(x[0])]
    if 3 * len(fitting) < len(below):
        return []
    return [name for name, *under in zip(row, *fitting, strict=False) if name and any(map(cells.is_number, under))]


def _assume_header(lines: list[str]) -> Header | None:
    """Accept a file with no header if each line has a step and a loss, as torchtitan's loss files do."""
    for delimiter in _DELIMITERS:
        rows = [row for _, row in _split(lines, delimiter)]
        if rows and all(map(cells.is_number, (cell for row in rows for cell in row))):
            if all(len(row) == 2 and row[0].isdigit() for row in rows):
                return Header(delimiter, 0, ["step", "loss"])
            if len(rows[0]) > 1:
                raise Unreadable("The columns have no names. Add a first line that names them, such as step and loss.")
    return None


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
