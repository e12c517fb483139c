"""`convcheck init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import UsageError

_DEFAULT_FILE = Path("convcheck.yaml")


def init(
    command: options.Command,
    file: Annotated[Path, typer.Option("--file", "-o", metavar="FILE", help="The suite to write.")] = _DEFAULT_FILE,
    steps: Annotated[int, typer.Option(metavar="N", min=2, max=100_000, help="Optimizer steps in the suite.")] = 40,
    precision: options.Precisions = None,
    reference: options.Reference = None,
    max_loss_gap: options.MaxLossGap = None,
    keep_fp32: options.KeepFp32 = None,
    accept: options.Accept = None,
    writable: options.Writable = None,
    timeout: options.Timeout = None,
    gpus: options.Gpus = None,
    device: options.Device = "auto",
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Write a suite for a training command.

    The command runs for a few steps, so that convcheck can see which precision it trains in.
    """
    from convcheck.api.init import init_suite, list_suite_commands
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen

    if file.exists():
        raise UsageError(f"{file} already exists, and will not be overwritten. Name another file with --file.")
    program = options.parse_program(command, writable, timeout, max_loss_gap, gpus, reference, keep_fp32, accept)
    console, shown = screen.console(), options.hide_secrets(program.command)
    screen.say(console, f"Running up to {steps} steps of: {shown}")
    draft = init_suite(program, file, steps, precision or (), device, out, TerminalProgress(console))
    screen.say(console, "\n".join(f"  {line}" for line in draft.observations))
    if any(options.hide_secrets(x) != shlex.join(x) for x in (program.command, program.reference or [])):
        warning = f"{file} contains a secret from the command. Move it to an environment variable before you commit."
        screen.say(console, warning, "yellow")
    if draft.refusal:
        screen.say(console, f"Wrote {file}, but a refresh would refuse its reference. {draft.refusal}", "yellow")
    heading = "Once that is fixed:" if draft.refusal else f"Wrote {file}. {draft.refresh_estimate} Next:"
    screen.say(console, "\n  ".join([heading, *list_suite_commands(file, device, draft.has_reference)]))
