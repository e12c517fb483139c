"""`convcheck history`."""

from pathlib import Path
from typing import Annotated

import typer

from convcheck.core.errors import Exit, UsageError


def history(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that was given to `run --history`.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for history.html. The default is the history folder.")
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="Exit with an error if a case fails or has a warning, or if the last run judged nothing."
        ),
    ] = False,
) -> None:
    """Show how each case has changed over past runs.

    This lists the outcomes, the margin to failing, the step time and the peak memory, and writes history.html.
    """
    from convcheck.core.files import locked, write_atomically
    from convcheck.history.records import has_later_than, read_all
    from convcheck.report import files, screen
    from convcheck.report import history as history_report

    console, records = screen.console(), read_all(folder)
    if not any(record.cases for record in records):
        screen.say(console, f"{folder} contains no runs. Add some with `convcheck run --history`.", "yellow")
        raise typer.Exit(Exit.NOTHING_RAN)
    overview = history_report.Overview(records, newest_is_unread=has_later_than(folder, records[-1]))
    history_report.show(console, overview.rows)
    page = (out or folder) / files.HISTORY
    files.refuse_foreign_files(page.parent, (files.HISTORY,))
    try:
        with locked(page.parent):
            write_atomically(page, history_report.page(overview))
    except OSError as error:
        raise UsageError(f"{page} cannot be written: {error.strerror}. Choose another --out.") from None
    screen.say(console, f"\n{overview.verdict.words}: {overview.tally}. Page: {page}", "bold")
    raise typer.Exit(overview.verdict.strict_exit if strict else Exit.PASSED)
