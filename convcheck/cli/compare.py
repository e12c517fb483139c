"""`convcheck compare`."""

from typing import Annotated

import typer
from typer import Argument, Option

from convcheck.cli import options


def compare(
    logs: Annotated[
        list[str],
        Argument(metavar="LOG...", help="CSV, TSV, JSON, JSON Lines or TensorBoard. FILE::RUN is one run of several."),
    ],
    reference: Annotated[
        list[str] | None, Option(metavar="LOG", help="A healthy run to hold them to. Give it once for each.")
    ] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The column to judge, if not the usual loss.")] = None,
    held_out: Annotated[str | None, Option(metavar="NAME", help="The column of the held-out loss.")] = None,
    step: Annotated[str | None, Option(metavar="NAME", help="The column that counts the steps.")] = None,
    pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="For any text. Its named groups are the columns, such as step and loss."),
    ] = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Judge the logs of finished runs, of any framework, by themselves or against references."""
    from convcheck.api import compare as comparing
    from convcheck.logs.curves import Choice
    from convcheck.report import screen, terminal, writing

    results = comparing.compare(logs, reference or [], Choice(metric, held_out, step), pattern, out)
    results = writing.append_job_summary(results)
    terminal.show(screen.console(), results, out)
    raise typer.Exit(results.exit_code)
