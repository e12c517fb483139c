"""`convcheck init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import UsageError


def init(
    command: options.Command,
    file: Annotated[Path, typer.Option("--file", "-o", metavar="FILE", help="The suite file to write.")] = Path(
        "convcheck.yaml"
    ),
    steps: Annotated[int, typer.Option(metavar="N", min=2, max=100_000, help="Optimizer steps in the suite.")] = 40,
    precision: options.Precisions = None,
    max_loss_gap: options.MaxLossGap = None,
    writable: options.Writable = None,
    timeout: options.Timeout = None,
    device: options.Device = "auto",
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Watch your training command for a few steps, and write a suite for it."""
    from convcheck.api import first_look as sighting
    from convcheck.api import init as starting
    from convcheck.api import output
    from convcheck.cli.live import Live
    from convcheck.report import screen
    from convcheck.runner.machine import Placement, open_machine

    if file.exists():
        raise UsageError(f"{file} exists, and stays as it is. Name another with --file.")
    program, shown = options.program(command, "init", writable, timeout)
    limit = options.max_loss_gap(max_loss_gap)
    asked, console = sighting.forceable(precision or ()), screen.console()
    screen.say(console, f"Watching up to {steps} steps of: {shown}")
    progress = Live(console)
    with open_machine(Placement(device), progress.remark) as machine, output.claimed(out / "init") as folder:
        draft = starting.draft(program, file, steps, asked, machine, folder, progress, limit)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(draft.suite)
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}.") from None
    screen.say(console, "\n".join(f"  {line}" for line in draft.seen))
    if shown != shlex.join(program.command):
        screen.say(
            console, f"{file} holds a secret from the command. Pass it in a variable before you commit that.", "yellow"
        )
    name, first = shlex.quote(str(file)), "Next:" if draft.ready else "Edit its `reference:`, then:"
    screen.say(
        console, f"Wrote {file}. {draft.cost} {first}\n  convcheck baseline refresh {name}\n  convcheck run {name}"
    )
