"""`convcheck history`."""

from pathlib import Path
from typing import Annotated

import typer

from convcheck.core.errors import Exit, UsageError


def history(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of `run --history`.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where history.html goes. The default is DIR.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a case is red or has a warning, or if the last night ran nothing.")
    ] = False,
) -> None:
    """Show each case's outcome, band used, step time and peak memory over the nights."""
    from convcheck.core.files import locked, write_whole
    from convcheck.history.records import has_later_than, read_all
    from convcheck.report import files, screen
    from convcheck.report import history as history_report

    console, records = screen.console(), read_all(folder)
    if not any(record.cases for record in records):
        screen.say(console, f"{folder} holds no record. `convcheck run --history` adds one for each run.", "yellow")
        raise typer.Exit(Exit.NOTHING_RAN)
    overview = history_report.Overview(records, newest_is_unread=has_later_than(folder, records[-1]))
    history_report.show(console, overview.rows)
    page = (out or folder) / files.HISTORY
    files.refuse_foreign_files(page.parent, (files.HISTORY,))
    try:
        with locked(page.parent):
            write_whole(page, history_report.page(overview))
    except OSError as error:
        raise UsageError(f"{page} cannot be written: {error.strerror}. Choose another --out.") from None
    screen.say(console, f"\n{overview.verdict.words}: {overview.tally}. Page: {page}", "bold")
    raise typer.Exit(overview.verdict.strict_exit if strict else Exit.PASSED)
