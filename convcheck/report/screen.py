"""Prints lines and tables on a terminal or into a CI log. Text is passed to rich as `Text`, never as markup."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import zip_longest

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from convcheck.core.ci_commands import escape_ci_commands
from convcheck.report import text

STYLES = {"passed": "green", "failed": "red", "error": "magenta", "skipped": "yellow"}
BARS = "▁▂▃▄▅▆▇█"


def console() -> Console:
    plain = bool(os.environ.get("CI")) or not Console().is_terminal
    return Console(
        highlight=False,
        markup=False,
        emoji=False,
        force_interactive=False if plain else None,
        color_system=None if os.environ.get("NO_COLOR") or (plain and not os.environ.get("FORCE_COLOR")) else "auto",
        width=200 if plain else None,
    )


def _escape(screen: Console, words: str) -> str:
    """Escape what the stream cannot encode, and what a CI server that reads the log would take for a command."""
    if not screen.is_interactive:
        words = escape_ci_commands(words)
    return words.encode(screen.encoding, "backslashreplace").decode(screen.encoding)


def say(screen: Console, words: str, style: str = "") -> None:
    # Not wrapped, so that a command or a path can be copied whole.
    screen.print(Text(_escape(screen, text.printable(words)), style), soft_wrap=True)


def _fit_columns(columns: list[tuple[str, ...]], room: int) -> list[int]:
    """Narrow the widest column first, as rich does, but split a word only if it is wider than half of `room`."""
    widths = [max(1, *map(cell_len, column)) for column in columns]
    longest = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    least = [min(word, max(room // 2, 10)) for word in longest]
    widths = [min(width, max(room, floor)) for width, floor in zip(widths, least, strict=True)]
    while sum(widths) > room and (wide := [at for at, width in enumerate(widths) if width > least[at]]):
        widths[max(wide, key=widths.__getitem__)] -= 1
    return widths


def table(screen: Console, head: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD if screen.is_interactive else None, pad_edge=False, show_edge=False)
    cells = [[_escape(screen, text.one_line(cell)) for cell in row] for row in [head, *rows]]
    gaps = (3 if grid.box else 2) * (len(cells[0]) - 1)
    widths = _fit_columns(list(zip_longest(*cells, fillvalue="")), screen.width - gaps)
    for title, width in zip(cells[0], widths, strict=True):
        grid.add_column(Text(title), overflow="fold", width=width)
    for row in cells[1:]:
        grid.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
    for line in screen.render_lines(grid, screen.options.update_width(sum(widths) + gaps), pad=False):
        joined = Text.assemble(*((part.text, part.style or "") for part in line))
        joined.rstrip()
        # Wrapping a cell can move a CI command to the start of a line, where the CI server would run it.
        if (safe := _escape(screen, joined.plain)) != joined.plain:
            joined = Text(safe)
        screen.print(joined, soft_wrap=True)
