"""`convcheck init`, `list`, `validate`, `doctor` and `schema`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from convcheck.cli import options
from convcheck.errors import BaselineError, Exit, UsageError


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


def list_cases(
    suites: Annotated[
        list[str] | None, typer.Argument(metavar="[SUITE...]", help="The default is all bundled suites.")
    ] = None,
    k: options.Select = None,
    device: options.Device = "auto",
) -> None:
    """List the cases, and which of them can run here."""
    from convcheck.baseline import store
    from convcheck.execute.hardware import detect
    from convcheck.judge.placement import ranks_of, why_it_cannot_run
    from convcheck.report import screen
    from convcheck.suite.locate import bundled_folder, bundled_names, load_all
    from convcheck.suite.select import select

    names = {str(bundled_folder() / f"{name}.yaml"): name for name in bundled_names()}
    selection, hardware, console = select(load_all(suites or names), k), detect(device), screen.console()
    for notice in hardware.unusable:
        screen.say(console, notice, "yellow")
    for suite, cases in selection:
        whys = [why_it_cannot_run(suite, case, hardware) for case in cases]
        rows = [
            (
                case.name,
                case.precision,
                str(ranks_of(case, hardware)),
                case.expect or "",
                f"no: {why}" if why else "yes",
            )
            for case, why in zip(cases, whys, strict=True)
        ]
        screen.table(
            console, (names.get(suite.argument, suite.name), "precision", "ranks", "expect", "runs here"), rows
        )
        try:
            if not all(whys):
                store.load_for(suite)
        except BaselineError as error:
            screen.say(console, str(error), "yellow")
        console.print()
    if not selection:
        screen.say(console, "No case was selected.")
        raise typer.Exit(Exit.NOTHING_RAN)


def validate(suites: options.Suites) -> None:
    """Check suite files, without running anything."""
    from convcheck.report.text import one_line
    from convcheck.suite.locate import load_all

    for suite in load_all(suites):
        print(one_line(f"{suite.path}: valid, with {len(suite.cases)} case{'s' * (len(suite.cases) != 1)}."))


def doctor() -> None:
    """Show versions, devices and back ends, and what is missing."""
    from convcheck.api.doctor import examine
    from convcheck.report import screen

    items = examine()
    screen.table(screen.console(), ("part", "state"), [(item.name, item.state) for item in items])
    raise typer.Exit(Exit.UNJUDGED if any(item.broken for item in items) else Exit.PASSED)


def schema() -> None:
    """Print the JSON Schema of suite files, for editors."""
    from convcheck.suite.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))
