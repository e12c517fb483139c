"""`convcheck baseline refresh` and `convcheck baseline show`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import convcheck
from convcheck.api import output
from convcheck.cli import options
from convcheck.core.errors import BaselineError, Exit, RefreshRefused, choose_exit_code

if TYPE_CHECKING:
    from convcheck.baseline.change import Change
    from convcheck.suite.model import Suite


def refresh(
    suites: options.Suites,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Replace an existing baseline without asking.")] = False,
    allow_worse: Annotated[
        bool, typer.Option("--allow-worse", help="Replace the baseline even if the new reference learns worse.")
    ] = False,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
    executor: options.Executor = "local",
    address: options.Address = None,
) -> None:
    """Record a new baseline, and replace the stored one.

    The reference runs several times, most of them with added rounding noise. Those runs (its twins) show how far
    rounding alone can move a result. You see the old and the new baseline side by side before anything is replaced.
    """
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen

    console = screen.console()

    def review(suite: "Suite", change: "Change", folder: Path) -> None:
        progress.clear_bars()
        screen.table(console, (suite.name, "old", "new"), change.rows)
        screen.say(console, "\n".join([*change.remarks, f"Plot: {folder / output.COMPARISON_PLOT}"]))
        if suite.baseline_path.exists() and not yes and (allow_worse or not change.worse):
            _require_confirmation(f"Replace {suite.baseline_path}?")

    with TerminalProgress(console) as progress:
        outcomes = convcheck.refresh(
            *suites,
            allow_worse=allow_worse,
            device=device,
            jobs=jobs,
            threads=threads,
            out=out,
            executor=executor,
            address=address,
            review=review,
            progress=progress,
        )
    for outcome in outcomes:
        if outcome.reason and outcome.exit_code == Exit.PASSED:
            screen.say(console, outcome.reason)
        elif outcome.reason:
            screen.say(console, f"The baseline of {outcome.suite} was not written. {outcome.reason}", "red")
        else:
            screen.say(console, f"Wrote {outcome.path}", "green")
    # A suite that cannot run on this machine decides the exit code only if no other suite ran.
    codes = [outcome.exit_code for outcome in outcomes]
    raise typer.Exit(choose_exit_code([x for x in codes if x != Exit.NOTHING_RAN] or codes))


def _require_confirmation(question: str) -> None:
    from convcheck.report.text import one_line

    try:
        answer = input(f"{one_line(question)} [y/N] ")
    except (EOFError, RuntimeError):  # RuntimeError means that stdin is closed
        print()
        raise RefreshRefused("There was no answer on standard input. In a script, add --yes.") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise RefreshRefused("The old baseline was kept.")


def show(
    suites: Annotated[list[str], typer.Argument(metavar="SUITE...", help="Suites, or baseline files.")],
) -> None:
    """Print a stored baseline.

    This shows when and where it was recorded, its reference, and for up to 20 steps the loss and its band,
    which is the range that rounding explains.
    """
    from convcheck.suite.selection import load_suites

    for argument in suites:
        if _is_baseline_file(argument):
            _print_baseline(Path(argument), None)
        else:
            for suite in load_suites([argument]):
                _print_baseline(suite.baseline_path, suite)


def _is_baseline_file(argument: str) -> bool:
    """Test the content as well as the extension, because a suite may be JSON too."""
    if not argument.endswith(".json") or not Path(argument).is_file():
        return False
    with open(argument, "rb") as stream:
        return b'"fingerprint"' in stream.read(200)


def _print_baseline(path: Path, suite: "Suite | None") -> None:
    from convcheck.baseline import store
    from convcheck.baseline.change import facts, loss_table
    from convcheck.report import screen

    console = screen.console()
    if suite and not suite.has_reference:
        raise BaselineError(f"{suite.path} has `reference: none`, so it has no baseline.")
    advice = f"\nRecord it with: {suite.refresh_command}" if suite else ""
    try:
        baseline = store.read(path)
    except BaselineError as error:
        raise BaselineError(f"{error}{advice}") from None
    provenance = {"file": str(path), "fingerprint": store.fingerprint(baseline.definition), **facts(baseline)}
    screen.table(console, (baseline.suite, ""), provenance.items())
    screen.say(console, f"\nReference: {json.dumps(baseline.definition, ensure_ascii=False)}\n")
    screen.table(console, ("step", "loss", *(f"{x} band" for x in baseline.spreads)), loss_table(baseline))
    if suite and (changes := store.differences(baseline.definition, suite.definition())):
        screen.say(console, f"\nThis baseline is stale: {'; '.join(changes)}.{advice}", "red")
