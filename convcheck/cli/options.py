"""Arguments and options that several commands share."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from convcheck.api import output
from convcheck.core.errors import UsageError
from convcheck.core.formats import MAX_LOSS_GAP

if TYPE_CHECKING:
    from convcheck.api.first_look import Program

Suites = Annotated[
    list[str], Argument(metavar="SUITE...", help="Suite files, folders of them, or names of bundled suites.")
]
OneSuite = Annotated[str, Argument(metavar="SUITE", help="A suite file, or the name of a bundled suite.")]
Select = Annotated[
    str | None, Option("-k", metavar="EXPR", help="A case's name, or words in it joined by and, or, not.")
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto takes GPUs when there are any.")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", metavar="N", help="Runs at once. The default is one for each core.")
]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads in each run. The default is OMP_NUM_THREADS, or 1.")
]
Out = Annotated[Path, Option(metavar="DIR", help="Where reports, traces and logs go.")]
Executor = Annotated[str, Option(metavar="local|ray", help="Run on this machine, or on a Ray cluster.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="The Ray cluster. The default is RAY_ADDRESS.")]
Strict = Annotated[
    bool, Option("--strict", help="A case that cannot run here is an error, and so is a check that should have run.")
]
Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="Your training command.")]
Precisions = Annotated[
    list[str] | None,
    Option(
        "--precision", metavar="bf16|fp16", help="What to apply to a command that trains in fp32. The default is both."
    ),
]
Writable = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="A file or folder that the program may really change. Repeat it for several."),
]
Timeout = Annotated[
    str | None,
    Option(
        metavar="S",
        help="The limit for one run, in seconds or as `10min`. The default is 30 minutes, and 2 for init's own runs.",
    ),
]
MaxLossGap = Annotated[
    str | None,
    Option(
        metavar="SHARE",
        help=f"How much higher than fp32's the format may make the loss, as 0.05 or 5%. The default is {MAX_LOSS_GAP}.",
    ),
]
DEFAULT_OUT = Path(output.DEFAULT)


def program(command: list[str], verb: str, writable: list[str] | None, timeout: str | None) -> tuple["Program", str]:
    """The program to check, and its command line with secrets hidden."""
    from pydantic import ValidationError

    from convcheck.api.first_look import Program
    from convcheck.suite.schema import Process

    words, shown = _command_words(command, verb)
    if "" in (writable or ()):
        raise UsageError("--writable needs a path, and was given an empty one.")
    try:
        seconds = Process.model_validate({"timeout": timeout}).timeout
    except ValidationError:
        raise UsageError(f"--timeout takes a time such as 90 or 10min, and this is {timeout!r}.") from None
    return Program(words, writable or (), seconds), shown


def max_loss_gap(text: str | None) -> float | None:
    from pydantic import TypeAdapter, ValidationError

    from convcheck.suite.values import ShareOfLoss

    try:
        return None if text is None else TypeAdapter[float](ShareOfLoss).validate_python(text)
    except ValidationError:
        raise UsageError(
            f"--max-loss-gap takes a share of the loss such as 0.05 or 5%, and this is {text!r}. From 1 up, it "
            "needs the percent sign."
        ) from None


def _command_words(command: list[str], verb: str) -> tuple[list[str], str]:
    """Its words, though it was quoted as one; and the line with its secrets hidden."""
    from convcheck.core.secrets import Secrets
    from convcheck.suite.values import split_command

    is_quoted = len(command) == 1 and not os.path.exists(command[0])
    try:
        words = split_command(command[0] if is_quoted else shlex.join(command))
    except ValueError as error:
        raise UsageError(f"The command: {error}") from None
    if not words or not words[0]:
        raise UsageError(f"The command is empty. Try: convcheck {verb} -- python train.py")
    return words, Secrets([os.environ], [words]).command_line(words)
