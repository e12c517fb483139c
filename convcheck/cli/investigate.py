"""`convcheck explain` and `convcheck audit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convcheck.cli import options
from convcheck.core.errors import Exit, UsageError
from convcheck.core.formats import FORMATS

if TYPE_CHECKING:
    from convcheck.baseline.model import Baseline
    from convcheck.core.results import CaseResult
    from convcheck.judge.jobs import Jobs
    from convcheck.suite.schema import Case
    from convcheck.suite.switches import Switch

_LAUNCHES_FOR_A_VERDICT, _LAUNCHES_FOR_FAULTS = 3, 50


@contextmanager
def _one_case(
    argument: str,
    k: str | None,
    folder: Path,
    device: str,
    jobs: int | None,
    threads: int | None,
    pick: Callable[[list["Case"]], "Case"],
) -> Iterator[tuple["Jobs", "Baseline", "Case"]]:
    from convcheck.api import output
    from convcheck.baseline import store
    from convcheck.cli.live import Live
    from convcheck.judge.jobs import Jobs
    from convcheck.report import screen
    from convcheck.runner.machine import Placement, open_machine
    from convcheck.runner.requirements import why_it_cannot_run
    from convcheck.suite.selection import load_suites, select

    suites = load_suites([argument])
    selection = select(suites, k)
    if len(selection) != 1:
        known = ", ".join(case.name for suite in suites for case in suite.cases)
        raise UsageError(f"{argument} holds several suites. Name one." if selection else f"-k {k} is none of {known}.")
    suite, cases = selection[0]
    progress = Live(screen.console())
    with open_machine(Placement(device, jobs, threads), progress.remark) as machine:
        if not (runnable := [case for case in cases if not why_it_cannot_run(suite, case, machine.hardware)]):
            raise UsageError(f"{cases[0].name} cannot run here: {why_it_cannot_run(suite, cases[0], machine.hardware)}")
        case, baseline = pick(runnable), store.load_for(suite)
        with output.claimed(folder) as own:
            yield Jobs(suite, machine, own, progress), baseline, case


def _the_only(cases: list["Case"]) -> "Case":
    if len(cases) > 1:
        raise UsageError(f"Pick one case with -k: {', '.join(case.name for case in cases)}.")
    return cases[0]


def _healthy_in_half(cases: list["Case"]) -> "Case":
    if not (healthy := [case for case in cases if not case.expect]):
        raise UsageError("An audit plants faults in a case that passes, and every case here has `expect:`.")
    return min(healthy, key=lambda x: (not x.is_half, not FORMATS[x.precision].needs_scale))


def explain(
    suite: options.OneSuite,
    k: options.Select = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Find the smallest set of a failing case's differences from the reference that still fails."""
    from convcheck.api import explain as explaining
    from convcheck.report import screen, text
    from convcheck.suite.switches import switches

    console = screen.console()

    def tried(switch: "Switch", verdict: "CaseResult") -> None:
        screen.say(
            console, f"without {text.one_line(switch.label)}: {verdict.outcome} {text.headline(verdict)}".rstrip()
        )

    with _one_case(suite, k, out / "explain", device, jobs, threads, _the_only) as (runner, baseline, case):
        screen.say(console, f"Running {text.one_line(case.name)}, then again with its differences off one by one.")
        runner.announce(_LAUNCHES_FOR_A_VERDICT * (1 + len(switches(case, runner.suite.reference))))
        found = explaining.explain(runner, baseline, case, tried)
    if found.result.outcome == "passed":
        screen.say(console, "It passes, so there is nothing to explain.", "green")
        return
    screen.say(console, "\n" + text.account(runner.suite.name, found.smallest))
    if found.needed:
        labels = "".join(f"\n  {text.one_line(switch.label)}" for switch in found.needed)
        screen.say(console, f"\nThe smallest set of differences that still fails:{labels}", "bold")
    else:
        planted = "the fault that it plants" if case.plant.model_fields_set else "the reference's own code or libraries"
        screen.say(console, f"\nIt fails with every difference switched off. The cause is in {planted}.", "bold")


def audit(
    suite: options.OneSuite,
    k: options.Select = None,
    healthy: Annotated[int, typer.Option(metavar="N", min=1, help="Healthy reruns with fresh rounding noise.")] = 10,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Plant faults at falling doses, and report the smallest that the suite catches.

    It audits the first fp16 case, or else the first bf16 case; -k picks another.
    """
    from convcheck.api import audit as auditing
    from convcheck.report import screen, text

    console = screen.console()
    with _one_case(suite, k, out / "audit", device, jobs, threads, _healthy_in_half) as (runner, baseline, case):
        screen.say(console, f"Auditing {text.label(runner.suite.name, case.name)}.")
        runner.announce(_LAUNCHES_FOR_FAULTS + healthy)
        found = auditing.audit(
            runner, baseline, case, healthy, lambda x: screen.say(console, f"tried {x.fault}", "dim")
        )
    if found.case.outcome != "passed":
        screen.say(
            console, f"{text.account(runner.suite.name, found.case)}\nOnly a case that passes can be audited.", "red"
        )
        raise typer.Exit(Exit.FAILED if found.case.outcome == "failed" else Exit.UNJUDGED)
    console.print()
    rows = [
        (x.fault, x.caught or (f"not tried: {x.why_not}" if x.why_not else "none"), x.cause or "", x.missed or "")
        for x in found.faults
    ]
    screen.table(console, ("fault", "smallest dose caught", "as", "missed"), rows)
    used = f"{max(found.healthy):.0%} of their bands"
    screen.say(console, f"\n{found.alarms} alarms in {healthy} healthy reruns, which used up to {used}.")
    if blind := [fault.fault for fault in found.faults if fault.blind]:
        advice = "Its bands are too wide: give it a calmer recipe, such as a lower learning rate or a warm-up."
        screen.say(console, f"The suite is blind to a gross fault: {', '.join(blind)}.\n{advice}", "bold red")
    if found.alarms:
        screen.say(
            console, "The suite raises false alarms. If the reference has changed, refresh its baseline.", "bold red"
        )
    raise typer.Exit(Exit.PASSED if found.passed else Exit.FAILED)
