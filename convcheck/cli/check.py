"""`convcheck check`."""

import typer

from convcheck.cli import options


def check(
    context: typer.Context,
    command: options.Command,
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
    """Compare a training command with itself in fp32, or with the command in --reference.

    If the command already trains in fp32, this tells you whether bf16 and fp16 are safe to switch on. It needs no
    suite, and no change to your code.
    """
    from convcheck.api.check import CheckRequest, check_command
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen, terminal, writing
    from convcheck.runner.machine import Placement

    program = options.parse_program(command, writable, timeout, max_loss_gap, gpus, reference, keep_fp32, accept)
    request = CheckRequest(program, precision or (), steps, quick, strict, Placement(device, jobs, threads))
    console = screen.console()
    screen.say(console, f"Checking: {options.hide_secrets(program.command)}")
    with TerminalProgress(console, is_check=True) as progress:
        outcome = check_command(request, out, progress)
    results = writing.append_job_summary(outcome.results)
    terminal.show(console, results, out, printed_notices=context.obj)
    if outcome.next_commands:
        screen.say(console, "\n  ".join(["\nTo keep this check as a suite:", *outcome.next_commands]))
    if outcome.fix_commands:
        screen.say(console, "\n  ".join(["\nTo find a remedy and prove it:", *outcome.fix_commands]))
    raise typer.Exit(results.exit_code)
