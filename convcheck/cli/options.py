"""Arguments and options that several commands share."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from convcheck.api import output
from convcheck.core.errors import UsageError
from convcheck.core.formats import MAX_LOSS_GAP
from convcheck.core.secrets import Secrets

if TYPE_CHECKING:
    from convcheck.api.first_look import Program

DEFAULT_OUT = Path(output.DEFAULT)

Suites = Annotated[
    list[str], Argument(metavar="SUITE...", help="Suite files, folders of suite files, or names of bundled suites.")
]
OneSuite = Annotated[str, Argument(metavar="SUITE", help="A suite file, or the name of a bundled suite.")]
Select = Annotated[
    str | None,
    Option("-k", metavar="EXPR", help="Select cases by name, or by an expression as in pytest: 'fp16 and not ddp'."),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to train. auto uses GPUs if there are any.")]
Jobs = Annotated[
    int | None,
    Option("--jobs", "-j", metavar="N", help="How many runs to start at once. The default is one for each core."),
]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads for each run. The default is OMP_NUM_THREADS, or 1.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The folder for reports, traces and logs.")]
Executor = Annotated[str, Option(metavar="local|ray", help="Run on this machine, or on a Ray cluster.")]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="The address of the Ray cluster. The default is RAY_ADDRESS.")
]
FreshBaseline = Annotated[
    bool, Option("--fresh-baseline", help="Record a temporary baseline now, and ignore the stored one.")
]
Strict = Annotated[bool, Option("--strict", help="Treat a skipped case, or a check that could not run, as an error.")]

# The options of `check`, `init` and `fix`, which take a training command in place of a suite.
Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="Your training command.")]
Precisions = Annotated[
    list[str] | None,
    Option(
        "--precision",
        metavar="bf16|fp16",
        help="The precision to try on an fp32 command. The default is both, or bf16 under --quick.",
    ),
]
Steps = Annotated[
    int | None,
    Option(metavar="N", min=2, max=100_000, help="Optimizer steps to check. The default is 40, or fewer if slow."),
]
Quick = Annotated[
    bool,
    Option(
        "--quick",
        help="Launch the program only once, and run the checks that need no fp32 reference. `fix` still makes a full "
        "check.",
    ),
]
Writable = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="Keep the program's writes to this file or folder; other writes are discarded. Can be repeated.",
    ),
]
Timeout = Annotated[
    str | None,
    Option(
        metavar="S",
        help="The time limit for one run, such as 90 (seconds) or 10min. The default is 30min, or 2min for the run "
        "that init observes.",
    ),
]
MaxLossGap = Annotated[
    str | None,
    Option(
        metavar="SHARE",
        help="How much higher the loss may be than in fp32 at the same weights and batch, such as 0.05 or 5%. "
        f"The default is {MAX_LOSS_GAP:.0%}.",
    ),
]
KeepFp32 = Annotated[
    list[str] | None,
    Option(
        "--keep-fp32",
        metavar="PLACE",
        help="Run this module or these lines in fp32, with no edit to the program: NAME (with * for any characters), "
        "FILE:LINE or FILE:FIRST-LAST. Can be repeated.",
    ),
]
Accept = Annotated[
    list[str] | None,
    Option(
        metavar="CAUSE@PLACE",
        help="List this known finding, but do not fail on it, as in precision-loss@train.py:35. Can be repeated.",
    ),
]
Gpus = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        max=1024,
        help="GPUs for each run. The default is as many as the command's launcher starts processes, or 1.",
    ),
]
Reference = Annotated[
    str | None,
    Option(
        metavar="COMMAND",
        help="The command to compare with, in quotes. It may use any precision, environment or number of ranks. The "
        "default is your own command in fp32.",
    ),
]


def parse_program(
    command: list[str],
    writable: list[str] | None,
    timeout: str | None,
    max_loss_gap: str | None,
    gpus: int | None = None,
    reference: str | None = None,
    keep_fp32: list[str] | None = None,
    accept: list[str] | None = None,
) -> "Program":
    """Validate a training command and its options by the rules of the suite keys of the same names."""
    from convcheck.api.first_look import Program
    from convcheck.suite.values import Acceptances, Places, Seconds

    if not (words := _split_command(command, "The command")):
        raise UsageError("The command is empty. Write it after `--`, as in `-- python train.py`.")
    reference_words = None if reference is None else _split_command([reference], "--reference")
    if reference_words == []:
        raise UsageError('--reference needs a command in quotes, as in `--reference "python train.py --fp32"`.')
    if "" in (writable or ()):
        raise UsageError("--writable needs a path, but got an empty string.")
    seconds = None if timeout is None else _parse_number(timeout, Seconds, "--timeout takes a time such as 90 or 10min")
    share = None if max_loss_gap is None else parse_max_loss_gap(max_loss_gap)
    places, known = _parse_list(keep_fp32, Places, "--keep-fp32"), _parse_list(accept, Acceptances, "--accept")
    return Program(words, writable or (), seconds, share, gpus, reference_words, places, known)


def parse_max_loss_gap(text: str) -> float:
    from convcheck.suite.values import ShareOfLoss

    return _parse_number(text, ShareOfLoss, "--max-loss-gap takes a fraction below 1 or a percentage")


def hide_secrets(command: list[str]) -> str:
    return Secrets([os.environ], [command]).command_line(command)


def _parse_number(text: str, kind: Any, expected: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter[float](kind).validate_python(text)
    except ValidationError:
        raise UsageError(f"{expected}, but got {text!r}.") from None


def _parse_list(values: list[str] | None, kind: Any, flag: str) -> list[str]:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter[list[str]](kind).validate_python(values or [])
    except ValidationError as invalid:
        raise UsageError(f"{flag}: {invalid.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _split_command(command: list[str], subject: str) -> list[str]:
    """Validate the command's words. A whole command that was quoted as one argument is split first."""
    from convcheck.suite.advice import without_suite_advice
    from convcheck.suite.values import split_command

    is_quoted = len(command) == 1 and not os.path.exists(command[0])
    try:
        words: list[str] = split_command(command[0] if is_quoted else shlex.join(command))
    except ValueError as error:
        raise UsageError(f"{subject} is not valid: {without_suite_advice(str(error))}") from None
    return words if words and words[0] else []
