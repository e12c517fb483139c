"""`convcheck audit`."""

from typing import TYPE_CHECKING, Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import Exit

if TYPE_CHECKING:
    from convcheck.api.audit import Audit, Sensitivity


def audit(
    suite: options.OneSuite,
    k: options.Select = None,
    healthy: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many healthy runs to make when counting false alarms.")
    ] = 10,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Measure how small a fault a suite catches.

    Smaller and smaller faults are planted in a passing case, and healthy runs are checked for false alarms. The case
    is the first in fp16, or else the first in bf16; -k picks another.
    """
    from convcheck.api.audit import audit_case, choose_case_to_audit
    from convcheck.api.single_case import open_case
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen, text
    from convcheck.runner.machine import Placement

    console = screen.console()

    def print_fault(sensitivity: "Sensitivity") -> None:
        screen.say(console, f"finished: {sensitivity.fault}", "dim")

    placement, progress = Placement(device, jobs, threads), TerminalProgress(console)
    with open_case(suite, k, choose_case_to_audit, placement, out / "audit", progress) as (suite_jobs, baseline, case):
        screen.say(console, f"Auditing {text.label(suite_jobs.suite.name, case.name)}.")
        result = audit_case(suite_jobs, baseline, case, healthy, print_fault)
    if result.case.outcome != "passed":
        account = text.describe_case(suite_jobs.suite.name, result.case)
        screen.say(console, f"{account}\nOnly a case that passes can be audited.", "red")
        raise typer.Exit(Exit.FAILED if result.case.outcome == "failed" else Exit.UNJUDGED)
    _print_audit(result)
    raise typer.Exit(Exit.PASSED if result.passed else Exit.FAILED)


def _print_audit(result: "Audit") -> None:
    from convcheck.report import screen

    console, rows = screen.console(), []
    for x in result.faults:
        caught = f"not tried: {x.skip_reason}" if x.skip_reason else x.caught or "none"
        rows.append((x.fault, caught, x.cause or "", x.missed or ""))
    console.print()
    screen.table(console, ("planted fault", "smallest caught", "reported as", "largest missed"), rows)
    screen.say(
        console,
        f"\nFalse alarms: {result.false_alarms} in {len(result.band_used)} healthy runs, which used up to "
        f"{max(result.band_used):.0%} of the range that rounding explains.",
    )
    if missed := [x.fault for x in result.faults if x.is_never_caught]:
        screen.say(
            console,
            f"The suite misses even the largest fault of these kinds: {', '.join(missed)}.\n"
            "Make training less sensitive to rounding, for example with a lower learning rate or a warm-up.",
            "bold red",
        )
    if result.false_alarms:
        advice = "The suite raises false alarms. If the reference has changed, refresh its baseline."
        screen.say(console, advice, "bold red")
