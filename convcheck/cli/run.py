"""`convcheck run` and `convcheck report`."""

import contextlib
import itertools
from pathlib import Path
from typing import Annotated

import typer

from convcheck.api import output
from convcheck.cli import options
from convcheck.core.errors import Exit, UsageError
from convcheck.report.files import refuse_foreign_files


def run(
    suites: options.Suites,
    k: options.Select = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
    max_ranks: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Leave out the cases that need more ranks, and so more GPUs.")
    ] = None,
    strict: options.Strict = False,
    fresh_baseline: Annotated[
        bool, typer.Option("--fresh-baseline", help="Judge against a temporary baseline, recorded in this run.")
    ] = False,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Exit as `git bisect run` expects: 125 when it cannot judge.")
    ] = False,
    executor: options.Executor = "local",
    address: options.Address = None,
    history: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Add this run to the nights that are kept there.")
    ] = None,
) -> None:
    """Run suites, and judge each case against its fp32 baseline."""
    from convcheck.api import run as running
    from convcheck.cli.live import Live
    from convcheck.report import screen

    console = screen.console()
    try:
        with Live(console) as live:
            results = running.run(
                *suites,
                k=k,
                device=device,
                jobs=jobs,
                threads=threads,
                out=out,
                max_ranks=max_ranks,
                strict=strict,
                fresh_baseline=fresh_baseline,
                executor=executor,
                address=address,
                history=history,
                progress=live,
            )
    except running.Interrupted as interrupted:
        results = interrupted.results
    from convcheck.report import terminal, writing

    results = writing.append_job_summary(results)
    terminal.show(console, results, out)
    raise typer.Exit(results.exit_code)


def retire_old_reports(arguments: list[str]) -> None:
    """For a command line that could not be parsed, so that an earlier run's reports do not pass for this one's."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--out=") else [word])]
    out = next((Path(value) for key, value in itertools.pairwise(words) if key == "--out"), options.DEFAULT_OUT)
    with contextlib.suppress(OSError, UsageError):
        output.retire_reports(out)


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out folder of an earlier run.")
    ] = options.DEFAULT_OUT,
) -> None:
    """Render a run's reports again, from its stored traces."""
    from convcheck.report import results_json, screen, terminal, writing

    stored = results_json.read_results(folder)
    refuse_foreign_files(folder)
    results = writing.write_reports(stored, folder)
    terminal.show(screen.console(), results, folder)
    raise typer.Exit(Exit.UNJUDGED if results.problems else Exit.PASSED)
