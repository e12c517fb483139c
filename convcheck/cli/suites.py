"""The commands that inspect suites without running them: `list`, `validate` and `schema`."""

import json
from typing import Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import BaselineError, Exit


def list_cases(
    suites: Annotated[
        list[str] | None, typer.Argument(metavar="[SUITE...]", help="The default is all bundled suites.")
    ] = None,
    k: options.Select = None,
    device: options.Device = "auto",
) -> None:
    """List the cases, and whether each can run on this machine."""
    from convcheck.baseline import store
    from convcheck.report import screen
    from convcheck.runner.hardware import detect
    from convcheck.runner.requirements import count_ranks, why_it_cannot_run
    from convcheck.suite.selection import bundled_folder, bundled_names, load_suites, select

    # Bundled suites are loaded by path, so that a file of the same name in the working folder cannot hide one.
    bundled = {str(bundled_folder() / f"{name}.yaml"): name for name in bundled_names()}
    selection = select(load_suites(suites or bundled), k)
    hardware, console = detect(device), screen.console()
    for notice in hardware.unusable:
        screen.say(console, notice, "yellow")
    for suite, cases in selection:
        obstacles = [why_it_cannot_run(suite, case, hardware) for case in cases]
        rows = [
            (x.name, x.precision, str(count_ranks(x, hardware)), x.expect or "", f"no: {why}" if why else "yes")
            for x, why in zip(cases, obstacles, strict=True)
        ]
        title = bundled.get(suite.argument, suite.name)
        screen.table(console, (title, "precision", "ranks", "expected failure", "runs here"), rows)
        try:
            if not all(obstacles):
                store.load_if_any(suite)
        except BaselineError as error:
            screen.say(console, str(error), "yellow")
        console.print()
    if not selection:
        screen.say(console, "No case was selected.")
        raise typer.Exit(Exit.NOTHING_RAN)


def validate(suites: options.Suites) -> None:
    """Check suite files for mistakes, without running them."""
    from convcheck.report.text import one_line
    from convcheck.suite.selection import load_suites

    for suite in load_suites(suites):
        count = len(suite.cases)
        print(one_line(f"{suite.path}: valid, with {count} {'case' if count == 1 else 'cases'}."))


def schema() -> None:
    """Print the JSON Schema of suite files, for editors."""
    from convcheck.suite.schema import json_schema

    print(json.dumps(json_schema(), indent=1))
