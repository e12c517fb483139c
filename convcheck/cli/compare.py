"""`convcheck compare`."""

from typing import Annotated

import typer
from typer import Argument, Option

from convcheck.cli import options


def compare(
    logs: Annotated[
        list[str],
        Argument(
            metavar="LOG...",
            help="Console output, CSV, JSON, TensorBoard or MLflow logs. FILE::RUN picks one of several runs.",
        ),
    ],
    reference: Annotated[
        list[str] | None, Option(metavar="LOG", help="The log of a healthy run to compare with. Can be repeated.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The column to judge. The default is every training loss.")
    ] = None,
    held_out: Annotated[str | None, Option(metavar="NAME", help="The column of the validation loss.")] = None,
    step: Annotated[str | None, Option(metavar="NAME", help="The column of the step number.")] = None,
    pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="Read plain text with this regex. Its named groups, such as loss, are columns."),
    ] = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Judge the loss curves in the logs of finished runs.

    The logs can come from any framework. With --reference, each is also compared with healthy runs.
    """
    from convcheck.api.compare import compare_logs
    from convcheck.logs.curves import Choice
    from convcheck.report import screen, terminal, writing

    results = compare_logs(logs, reference or [], Choice(metric, held_out, step), pattern, out)
    results = writing.append_job_summary(results)
    terminal.show(screen.console(), results, out)
    raise typer.Exit(results.exit_code)
