"""`convcheck history`."""

from pathlib import Path
from typing import Annotated

import typer

from convcheck.errors import Exit, UsageError


def history(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of `run --history`.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where history.html goes. The default is DIR.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if a case is red or has a warning.")] = False,
) -> None:
    """Show each case's outcome, band used, step time and peak memory over the nights."""
    from convcheck.files import locked, write_whole
    from convcheck.history.course import courses
    from convcheck.history.records import has_later_than, read_all
    from convcheck.report import names, nights, screen

    console, records = screen.console(), read_all(folder)
    if not (rows := nights.rows_of(courses(records))):
        screen.say(console, f"{folder} holds no record. `convcheck run --history` adds one for each run.", "yellow")
        raise typer.Exit(Exit.NOTHING_RAN)
    nights.show(console, rows)
    page = (out or folder) / names.HISTORY
    names.refuse_strangers(page.parent, (names.HISTORY,))
    try:
        with locked(page.parent):
            write_whole(page, nights.page(rows, records))
    except OSError as error:
        raise UsageError(f"{page} cannot be written: {error.strerror}. Choose another --out.") from None
    screen.say(console, f"\n{nights.tally(rows, records)}. Page: {page}", "bold")
    if strict and any(row.red_since or row.warnings for row in rows):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.UNJUDGED if strict and has_later_than(folder, records[-1]) else Exit.PASSED)
