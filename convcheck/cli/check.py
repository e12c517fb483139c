"""`convcheck check`, and the options that `convcheck fix` shares with it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import typer

from convcheck.cli import options

if TYPE_CHECKING:
    from rich.console import Console

    from convcheck.api.check import CheckOutcome
    from convcheck.runner.machine import Placement


@dataclass(frozen=True)
class CheckOptions:
    precision: options.Precisions = None
    reference: options.Reference = None
    steps: options.Steps = None
    quick: options.Quick = False
    strict: options.Strict = False
    max_loss_gap: options.MaxLossGap = None
    keep_fp32: options.KeepFp32 = None
    accept: options.Accept = None
    writable: options.Writable = None
    timeout: options.Timeout = None
    gpus: options.Gpus = None
    device: options.Device = "auto"
    jobs: options.Jobs = None
    threads: options.Threads = None
    out: options.Out = options.DEFAULT_OUT

    @property
    def placement(self) -> "Placement":
        from convcheck.runner.machine import Placement

        return Placement(self.device, self.jobs, self.threads)


def takes_check_options(command: Callable[..., None]) -> Callable[..., None]:
    """Make typer see the fields of `CheckOptions` in place of the command's last parameter, `**given`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(CheckOptions).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


@takes_check_options
def check(context: typer.Context, command: options.Command, **given: Any) -> None:
    """Compare a training command with itself in fp32, or with the command in --reference.

    If the command already trains in fp32, this tells you whether bf16 and fp16 are safe to switch on. It needs no
    suite, and no change to your code.
    """
    from convcheck.report import screen, terminal, writing

    console, chosen = screen.console(), CheckOptions(**given)
    outcome = run_check(console, command, chosen)
    results = writing.append_job_summary(outcome.results)
    terminal.show(console, results, chosen.out, printed_notices=context.obj)
    if outcome.next_commands:
        screen.say(console, "\n  ".join(["\nTo keep this check as a suite:", *outcome.next_commands]))
    if outcome.fix_commands:
        screen.say(console, "\n  ".join(["\nTo find a remedy and prove it:", *outcome.fix_commands]))
    raise typer.Exit(results.exit_code)


def run_check(console: "Console", command: list[str], chosen: CheckOptions, fixes: bool = False) -> "CheckOutcome":
    from convcheck.api.check import CheckRequest, check_command
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen

    program = options.parse_program(
        command,
        writable=chosen.writable,
        timeout=chosen.timeout,
        max_loss_gap=chosen.max_loss_gap,
        gpus=chosen.gpus,
        reference=chosen.reference,
        keep_fp32=chosen.keep_fp32,
        accept=chosen.accept,
    )
    precisions = chosen.precision or ()
    request = CheckRequest(program, precisions, chosen.steps, chosen.quick, chosen.strict, chosen.placement, fixes)
    screen.say(console, f"Checking: {options.hide_secrets(program.command)}")
    with TerminalProgress(console, is_check=True) as progress:
        return check_command(request, chosen.out, progress)
