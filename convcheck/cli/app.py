"""The commands, in the order in which --help lists them."""

from typing import Annotated

import typer

import convcheck
from convcheck.cli import (
    baseline,
    check,
    compare,
    doctor,
    history,
    init,
    investigate,
    list_cases,
    run,
    schema,
    validate,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"convcheck {convcheck.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Does mixed-precision PyTorch training still converge as fp32 does? If not, where and why.

    Start with `convcheck check -- python train.py`, or try `convcheck run smoke`.
    """


app.command(context_settings={"allow_interspersed_args": False})(check.check)
app.command()(run.run)
app.command(context_settings={"allow_interspersed_args": False})(init.init)
app.command()(compare.compare)
app.command()(history.history)
app.command()(investigate.explain)
app.command()(investigate.audit)
app.command()(run.report)
app.command("list")(list_cases.list_cases)
app.command()(validate.validate)
app.command()(doctor.doctor)
app.command()(schema.schema)

_baseline = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Record or print a suite's baseline.")
_baseline.command()(baseline.refresh)
_baseline.command()(baseline.show)
app.add_typer(_baseline, name="baseline")
