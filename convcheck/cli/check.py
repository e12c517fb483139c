"""`convcheck check`."""

from typing import Annotated

import typer

from convcheck.cli import options


def check(
    command: options.Command,
    precision: options.Precisions = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, max=100_000, help="Optimizer steps. The default goes by their pace."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only what needs no bands: invariants, probes and the shadow step.")
    ] = False,
    strict: options.Strict = False,
    max_loss_gap: options.MaxLossGap = None,
    writable: options.Writable = None,
    timeout: options.Timeout = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Judge your training command against itself in fp32, with no suite and no edit."""
    from convcheck.api import check as checking
    from convcheck.cli.live import Live
    from convcheck.report import screen, terminal, writing
    from convcheck.runner.machine import Placement

    program, shown = options.program(command, "check", writable, timeout)
    limit, console = options.max_loss_gap(max_loss_gap), screen.console()
    screen.say(console, f"Watching: {shown}")
    placement = Placement(device, jobs, threads)
    request = checking.Request(
        program.command, precision or (), steps, quick, strict, placement, program.writable, program.timeout, limit
    )
    with Live(console, tells_findings=True) as live:
        checked = checking.check(request, out, live)
    results = writing.append_job_summary(checked.results)
    terminal.show(console, results, out)
    if checked.init and all(case.outcome != "error" for case in results.cases):
        then = "convcheck baseline refresh convcheck.yaml\n  convcheck run convcheck.yaml"
        screen.say(console, f"\nTo keep this check as a suite, with a stored baseline:\n  {checked.init}\n  {then}")
    raise typer.Exit(results.exit_code)
