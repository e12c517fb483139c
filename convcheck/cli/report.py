"""`convcheck report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from convcheck.cli import options
from convcheck.core.errors import Exit


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of an earlier run.")] = options.DEFAULT_OUT,
) -> None:
    """Rewrite the reports of an earlier run, without training."""
    from convcheck.report import results_json, screen, terminal, writing
    from convcheck.report.files import refuse_foreign_files

    stored = results_json.read_results(folder)
    refuse_foreign_files(folder)
    results = writing.write_reports(stored, folder)
    terminal.show(screen.console(), results, folder)
    raise typer.Exit(Exit.UNJUDGED if results.problems else Exit.PASSED)
