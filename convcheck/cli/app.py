"""The commands, in the order in which --help lists them."""

from typing import Annotated

import typer

import convcheck
from convcheck.cli import (
    audit,
    baseline,
    check,
    compare,
    doctor,
    explain,
    fix,
    history,
    init,
    report,
    run,
    suites,
    watch,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"convcheck {convcheck.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Does mixed-precision PyTorch training still converge as fp32 does? If not, where and why.

    Start with `convcheck check -- python train.py`, or try the bundled example with `convcheck run smoke`.

    A suite is a YAML file that names one run (the reference) and the runs to compare with it (the cases). Its
    baseline is a stored recording of the reference, with the range around it that rounding explains.
    """


# Options after the training command's first word belong to that command.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

app.command(context_settings=_TAKES_A_COMMAND)(check.check)
app.command()(fix.fix)
app.command(context_settings=_TAKES_A_COMMAND)(init.init)
app.command(context_settings=_TAKES_A_COMMAND)(watch.watch)
app.command()(run.run)
app.command()(compare.compare)
app.command()(history.history)
app.command()(explain.explain)
app.command()(audit.audit)
app.command()(report.report)
app.command("list")(suites.list_cases)
app.command()(suites.validate)
app.command()(suites.schema)
app.command()(doctor.doctor)

_baseline = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Record or print a suite's baseline.")
_baseline.command()(baseline.refresh)
_baseline.command()(baseline.show)
app.add_typer(_baseline, name="baseline")
