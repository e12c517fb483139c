"""`convcheck init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from convcheck.cli import options
from convcheck.errors import UsageError


def init(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Your training command.")],
    file: Annotated[Path, typer.Option("--file", "-o", metavar="FILE", help="The suite file to write.")] = Path(
        "convcheck.yaml"
    ),
    steps: Annotated[int, typer.Option(metavar="N", min=2, max=100_000, help="Optimizer steps in the suite.")] = 40,
    device: options.Device = "auto",
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Watch your training command for a few steps, and write a suite for it."""
    from convcheck.api import output, starting
    from convcheck.judge.machine import Placement, opened
    from convcheck.report import screen
    from convcheck.secrets import Secrets
    from convcheck.suite.values import split_command

    if file.exists():
        raise UsageError(f"{file} exists, and stays as it is. Name another with --file.")
    try:
        words = split_command(
            command[0] if len(command) == 1 and not Path(command[0]).exists() else shlex.join(command)
        )
    except ValueError as error:
        raise UsageError(f"The command: {error}") from None
    if not words:
        raise UsageError("The command is empty. Try: convcheck init -- python train.py")
    console, secrets = screen.console(), Secrets([os.environ], [words])
    shown = [secrets.hidden(word) for word in words]
    screen.say(console, f"Watching up to {steps} steps of: {shlex.join(shown)}")
    with opened(Placement(device)) as machine, output.claimed(out / "init") as folder:
        draft = starting.draft(words, file, steps, machine, folder)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(draft.suite)
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}.") from None
    screen.say(console, "\n".join(f"  {line}" for line in draft.seen))
    if shown != words:
        screen.say(
            console, f"{file} holds a secret from the command. Pass it in a variable before you commit that.", "yellow"
        )
    name, first = shlex.quote(str(file)), "Next:" if draft.ready else "Edit its `reference:`, then:"
    screen.say(console, f"Wrote {file}. {first}\n  convcheck baseline refresh {name}\n  convcheck run {name}")
