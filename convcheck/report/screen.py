"""Printing on a terminal or into a CI log. Users' text is passed to rich as Text, never as markup."""

from __future__ import annotations

import os
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from convcheck.ci_commands import defused
from convcheck.report import text

STYLES = {"passed": "green", "failed": "red", "error": "magenta", "skipped": "yellow"}


def console() -> Console:
    probe = Console()
    plain = bool(os.environ.get("CI")) or not probe.is_terminal
    return Console(
        highlight=False,
        markup=False,
        emoji=False,
        force_interactive=False if plain else None,
        color_system=None if os.environ.get("NO_COLOR") or (plain and not os.environ.get("FORCE_COLOR")) else "auto",
        width=200 if plain else None,
    )


def _shown(screen: Console, words: str) -> str:
    if not screen.is_interactive:  # a log, which some CI server may be reading
        words = defused(words)
    return words.encode(screen.encoding, "backslashreplace").decode(screen.encoding)


def say(screen: Console, words: str, style: str = "") -> None:
    # Not wrapped, so that a command or a path can be copied whole.
    screen.print(Text(_shown(screen, text.printable(words)), style), soft_wrap=True)


def table(screen: Console, head: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD if screen.is_interactive else None, pad_edge=False, show_edge=False)
    for title in head:
        grid.add_column(Text(_shown(screen, text.one_line(title))), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(_shown(screen, text.one_line(cell)), STYLES.get(cell, "")) for cell in row))
    for line in screen.render_lines(grid, pad=False):
        joined = Text.assemble(*((part.text, part.style or "") for part in line))
        joined.rstrip()
        if (safe := _shown(screen, joined.plain)) != joined.plain:  # a folded cell has put a command at a line's start
            joined = Text(safe)
        screen.print(joined, soft_wrap=True)
