"""`convcheck baseline refresh` and `convcheck baseline show`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import BaselineError, Exit, RefreshRefused, first_that_applies

if TYPE_CHECKING:
    from convcheck.baseline.change import Change
    from convcheck.suite.model import Suite


def refresh(
    suites: options.Suites,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Replace an existing baseline without asking.")] = False,
    allow_worse: Annotated[
        bool, typer.Option("--allow-worse", help="Accept a reference that learns worse than the old band allows.")
    ] = False,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
    executor: options.Executor = "local",
    address: options.Address = None,
) -> None:
    """Record the reference and its twins, show old against new, and replace the baseline."""
    from convcheck.api import refresh as refreshing
    from convcheck.cli.live import Live
    from convcheck.report import screen

    console = screen.console()

    def review(suite: "Suite", change: "Change", folder: Path) -> None:
        live.pause()
        screen.table(console, (suite.name, "old", "new"), change.rows)
        screen.say(console, "\n".join([*change.remarks, f"Plot: {folder / 'comparison.png'}"]))
        if suite.baseline_path.exists() and not yes and (allow_worse or not change.worse):
            _ask(f"Replace {suite.baseline_path}?")

    with Live(console) as live:
        done = refreshing.refresh(
            *suites,
            allow_worse=allow_worse,
            device=device,
            jobs=jobs,
            threads=threads,
            out=out,
            executor=executor,
            address=address,
            review=review,
            progress=live,
        )
    for each in done:
        if each.reason:
            screen.say(console, f"The baseline of {each.suite} was not written. {each.reason}", "red")
        else:
            screen.say(console, f"Wrote {each.path}", "green")
    codes = [each.exit_code for each in done]
    raise typer.Exit(first_that_applies([x for x in codes if x != Exit.NOTHING_RAN] or codes))


def _ask(question: str) -> None:
    from convcheck.report.text import one_line

    try:
        answer = input(f"{one_line(question)} [y/N] ")
    except (EOFError, RuntimeError):  # the latter when stdin is closed
        print()
        raise RefreshRefused("Nobody confirmed the replacement. In a script, add --yes.") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise RefreshRefused("The old one stays.")


def show(
    suites: Annotated[list[str], typer.Argument(metavar="SUITE...", help="Suites, or baseline files.")],
) -> None:
    """Print a baseline: its provenance, its reference, and the band of its loss."""
    from convcheck.baseline import store
    from convcheck.baseline.change import facts, loss_table
    from convcheck.report import screen
    from convcheck.suite.selection import load_suites

    console = screen.console()
    for argument in suites:
        files = (
            [(Path(argument), None)]
            if _is_baseline(argument)
            else [(x.baseline_path, x) for x in load_suites([argument])]
        )
        for path, suite in files:
            try:
                baseline = store.read(path)
            except BaselineError as error:
                raise BaselineError(f"{error}\nRecord it with: {suite.refresh_command}" if suite else error) from None
            recorded = {"file": str(path), "fingerprint": store.fingerprint(baseline.definition), **facts(baseline)}
            screen.table(console, (baseline.suite, ""), recorded.items())
            screen.say(console, f"\nReference: {json.dumps(baseline.definition, ensure_ascii=False)}\n")
            screen.table(console, ("step", "loss", *(f"{x} band" for x in baseline.spreads)), loss_table(baseline))
            if suite and (changed := store.differences(baseline.definition, suite.definition())):
                screen.say(
                    console, f"\nIt is stale: {'; '.join(changed)}.\nRecord it with: {suite.refresh_command}", "red"
                )


def _is_baseline(argument: str) -> bool:
    """A suite may be JSON too."""
    if not argument.endswith(".json") or not Path(argument).is_file():
        return False
    with open(argument, "rb") as stream:
        return b'"fingerprint"' in stream.read(200)
