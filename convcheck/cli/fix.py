"""`convcheck fix`."""

from typing import Annotated, Any

import typer

from convcheck.cli import options
from convcheck.cli.check import CheckOptions, run_check, takes_check_options
from convcheck.core.errors import UsageError

_FOR_SUITES_TOO = ("strict", "device", "jobs", "threads", "out")


@takes_check_options
def fix(
    context: typer.Context,
    target: Annotated[
        list[str], typer.Argument(metavar="SUITE | -- COMMAND...", help="A suite, or your training command.")
    ],
    k: options.Select = None,
    fresh_baseline: options.FreshBaseline = False,
    **given: Any,
) -> None:
    """Find the fewest places to keep in fp32, or the setting, that removes a precision failure, and prove it.

    Give a training command after `--` as for `check`, or a suite with `-k CASE`. Your files are never edited.
    """
    from convcheck.api.fix import fix_suites
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen, terminal, writing
    from convcheck.suite.selection import bundled_names

    console, chosen = screen.console(), CheckOptions(**given)
    if len(target) == 1 and (k or target[0].endswith((".yaml", ".yml")) or target[0] in bundled_names()):
        if misplaced := [name for name, value in given.items() if value and name not in _FOR_SUITES_TOO]:
            raise UsageError(f"--{misplaced[0].replace('_', '-')} applies to a command. A suite has its own keys.")
        with TerminalProgress(console) as progress:
            results = fix_suites(target, k, chosen.strict, fresh_baseline, chosen.placement, chosen.out, progress)
    elif k or fresh_baseline:
        raise UsageError("-k and --fresh-baseline apply to one suite. Write a command's own options after `--`.")
    else:
        results = run_check(console, target, chosen, fixes=True).results
    results = writing.append_job_summary(results)
    terminal.show(console, results, chosen.out, printed_notices=context.obj)
    raise typer.Exit(results.exit_code)
