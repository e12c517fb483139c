"""`convcheck explain`."""

from typing import TYPE_CHECKING

from convcheck.cli import options

if TYPE_CHECKING:
    from convcheck.core.results import CaseResult
    from convcheck.suite.differences import Difference


def explain(
    suite: options.OneSuite,
    k: options.Select = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    threads: options.Threads = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Find which flags or settings make a case fail.

    The case's differences from the reference are undone one at a time, until only those that the failure needs remain.
    """
    from convcheck.api.explain import explain_case, require_one_case
    from convcheck.api.single_case import open_case
    from convcheck.cli.progress import TerminalProgress
    from convcheck.report import screen, text
    from convcheck.runner.machine import Placement

    console = screen.console()

    def print_trial(difference: "Difference", verdict: "CaseResult") -> None:
        line = f"without {text.one_line(difference.label)}: {verdict.outcome} {text.headline(verdict)}"
        screen.say(console, line.rstrip())

    placement, progress = Placement(device, jobs, threads), TerminalProgress(console)
    with open_case(suite, k, require_one_case, placement, out / "explain", progress) as (suite_jobs, baseline, case):
        name = text.one_line(case.name)
        screen.say(console, f"Running {name}, then undoing its differences from the reference one at a time.")
        explanation = explain_case(suite_jobs, baseline, case, print_trial)
    if explanation.result.outcome == "passed":
        screen.say(console, "The case passes, so there is nothing to explain.", "green")
        return
    screen.say(console, "\n" + text.describe_case(suite_jobs.suite.name, explanation.result))
    if explanation.needed:
        labels = "".join(f"\n  {text.one_line(difference.label)}" for difference in explanation.needed)
        screen.say(console, f"\nThe smallest set of differences that still fails:{labels}", "bold")
    else:
        origin = "the case's `plant:`" if case.plant.model_fields_set else "the reference's own code or libraries"
        screen.say(console, f"\nThe case still fails with every difference undone. The cause is in {origin}.", "bold")
