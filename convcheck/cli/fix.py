"""`convcheck fix`."""

from typing import Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import UsageError


def fix(
    context: typer.Context,
    target: Annotated[
        list[str], typer.Argument(metavar="SUITE | -- COMMAND...", help="A suite, or your training command.")
    ],
    k: options.Select = None,
    fresh_baseline: options.FreshBaseline = False,
    precision: options.Precisions = None,
    reference: options.Reference = None,
    steps: options.Steps = None,
    quick: options.Quick = False,
    strict: options.Strict = False,
    max_loss_gap: options.MaxLossGap = None,
    keep_fp32: options.KeepFp32 = None,
    accept: options.Accept = None,
    writable: options.Writable = None,
    timeout: options.Timeout = None,
    gpus: options.Gpus = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Find the fewest places to keep in fp32, or the setting, that removes a precision failure, and prove it.

    Give a training command after `--` as for `check`, or a suite with `-k CASE`. Your files are never edited.
    """
    from convcheck.api.check import CheckRequest, check_command
    from convcheck.api.fix import fix_suites
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen, terminal, writing
    from convcheck.runner.machine import Placement
    from convcheck.suite.selection import bundled_names

    console, placement = screen.console(), Placement(device, jobs, threads)
    is_suite = len(target) == 1 and (bool(k) or target[0].endswith((".yaml", ".yml")) or target[0] in bundled_names())
    with TerminalProgress(console, is_check=not is_suite) as progress:
        if is_suite:
            of_commands = ("precision", "reference", "steps", "quick", "max_loss_gap", "keep_fp32", "accept")
            if given := [x for x in (*of_commands, "writable", "timeout", "gpus") if context.params[x]]:
                raise UsageError(f"--{given[0].replace('_', '-')} applies to a command. A suite has its own keys.")
            results = fix_suites(target, k, strict, fresh_baseline, placement, out, progress)
        elif k or fresh_baseline:
            raise UsageError("-k and --fresh-baseline apply to one suite. Write a command's own options after `--`.")
        else:
            program = options.parse_program(target, writable, timeout, max_loss_gap, gpus, reference, keep_fp32, accept)
            screen.say(console, f"Checking: {options.hide_secrets(program.command)}")
            request = CheckRequest(program, precision or (), steps, quick, strict, placement, fixes=True)
            results = check_command(request, out, progress).results
    results = writing.append_job_summary(results)
    terminal.show(console, results, out, printed_notices=context.obj)
    raise typer.Exit(results.exit_code)
