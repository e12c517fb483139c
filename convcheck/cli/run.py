"""`convcheck run`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import convcheck
from convcheck.cli import options


def run(
    context: typer.Context,
    suites: options.Suites,
    k: options.Select = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
    max_ranks: Annotated[
        int | None, Option(metavar="N", min=1, help="Leave out the cases that need more than N ranks or GPUs.")
    ] = None,
    strict: options.Strict = False,
    fresh_baseline: options.FreshBaseline = False,
    bisect: Annotated[  # read in entry_point.py, because it also changes the exit code of errors
        bool, Option("--bisect", help="For `git bisect run`: exit with 125 (skip) if the commit cannot be judged.")
    ] = False,
    executor: options.Executor = "local",
    address: options.Address = None,
    history: Annotated[
        Path | None, Option(metavar="DIR", help="Add the results to this folder, for `convcheck history`.")
    ] = None,
) -> None:
    """Run suites, and compare each case with its baseline."""
    from convcheck.api.run import Interrupted
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen

    console = screen.console()
    try:
        with TerminalProgress(console) as progress:
            results = convcheck.run(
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
                progress=progress,
            )
    except Interrupted as interrupted:
        results = interrupted.results
    from convcheck.report import terminal, writing  # slow to import, and not needed to refuse an invalid suite

    results = writing.append_job_summary(results)
    terminal.show(console, results, out, printed_notices=context.obj)
    raise typer.Exit(results.exit_code)
