"""`convcheck watch`."""

import contextlib
import os
from typing import Annotated

from typer import Option

from convcheck.cli import options
from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.formats import MAX_LOSS_GAP


def watch(
    command: options.Command,
    every: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Sample every N steps. By default, as often as 1% of the time allows."),
    ] = None,
    max_loss_gap: options.MaxLossGap = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Run your real training job to its end, and check samples of its steps.

    The job keeps its results, files, output, signals and exit code. Each finding is printed once to stderr, and the
    reports stay current while the job runs.
    """
    from convcheck.api.watch import watch_command
    from convcheck.runner.foreground import exit_like_job

    limit = MAX_LOSS_GAP if max_loss_gap is None else options.parse_max_loss_gap(max_loss_gap)
    exit_like_job(watch_command(command, every, limit, out, _say))


def _say(message: str) -> None:
    """Print in one write, so that the job's own output cannot land inside the message."""
    from convcheck.report.text import printable

    with contextlib.suppress(OSError):  # stderr may be closed, or on a full disk
        os.write(2, escape_ci_commands(printable(f"convcheck: {message}\n")).encode(errors="backslashreplace"))
