"""`convcheck list`."""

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
    """List the cases, and which of them can run here."""
    from convcheck.baseline import store
    from convcheck.report import screen
    from convcheck.runner.hardware import detect
    from convcheck.runner.requirements import count_ranks, why_it_cannot_run
    from convcheck.suite.selection import bundled_folder, bundled_names, load_suites, select

    names = {str(bundled_folder() / f"{name}.yaml"): name for name in bundled_names()}
    selection, hardware, console = select(load_suites(suites or names), k), detect(device), screen.console()
    for notice in hardware.unusable:
        screen.say(console, notice, "yellow")
    for suite, cases in selection:
        whys = [why_it_cannot_run(suite, case, hardware) for case in cases]
        rows = [
            (
                case.name,
                case.precision,
                str(count_ranks(case, hardware)),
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
