"""The entry point of the `convcheck` command: signals, warnings, errors and the exit code."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

import typer

from convcheck.api import output
from convcheck.cli.app import app
from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.errors import ConvcheckError, ConvcheckWarning, Exit, UsageError
from convcheck.core.secrets import Secrets

_BISECT_SKIP = 125
"""The exit code on which `git bisect run` skips a commit."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] != ["watch"]:  # a watched job must inherit the signals and the environment as they are
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, _interrupt)
        output.keep_matplotlib_out_of_home()
    printed_warnings = _print_own_warnings_as_plain_lines()
    code = _run_command(printed_warnings)
    # Only `run` has this flag. After `check --`, it would belong to the user's own command.
    is_bisecting = sys.argv[1:2] == ["run"] and "--bisect" in sys.argv
    if is_bisecting and code in (Exit.USAGE, Exit.UNJUDGED, Exit.NOTHING_RAN):
        code = _BISECT_SKIP
    atexit.register(gc.freeze)  # spares the exit its collections; every file is already closed
    sys.exit(code)


def _run_command(printed_warnings: set[str]) -> int:
    try:
        app(prog_name="convcheck", obj=printed_warnings)  # so that a command's final report need not repeat them
    except SystemExit as stop:
        # Commands end with typer.Exit, so any other exit with the usage code is typer's own parsing error.
        is_unparsed = stop.code == Exit.USAGE and not isinstance(stop.__context__, typer.Exit)
        if is_unparsed and sys.argv[1:2] in (["run"], ["compare"], ["fix"]):
            _mark_reports_stale(sys.argv[2:])
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except ConvcheckError as error:
        _print_error(str(error))
        return error.exit_code
    except Exception as error:
        if os.environ.get("CONVCHECK_DEBUG"):
            traceback.print_exc()
        _print_error(
            f"convcheck hit an internal error: {type(error).__name__}: {error}\n"
            "Please report it, with the output of the same command run with CONVCHECK_DEBUG=1."
        )
        return Exit.UNJUDGED
    return Exit.PASSED


def _mark_reports_stale(arguments: list[str]) -> None:
    """Mark the reports stale after a parsing error too, so that CI cannot publish those of an earlier run."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--out=") else [word])]
    out = next((value for key, value in itertools.pairwise(words) if key == "--out"), output.DEFAULT)
    with contextlib.suppress(OSError, UsageError):
        output.mark_reports_stale(Path(out))


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut short the clean-up and the writing of the reports.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _print_own_warnings_as_plain_lines() -> set[str]:
    """Return a set that collects each warning as it is printed."""
    printed: set[str] = set()
    show_with_location = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, ConvcheckWarning):
            printed.add(str(message))
            _print_error(str(message))
        else:
            show_with_location(message, category, *args, **kwargs)

    warnings.simplefilter("always", ConvcheckWarning)
    warnings.showwarning = show
    return printed


def _print_error(message: str) -> None:
    from convcheck.report.text import printable

    print(escape_ci_commands(printable(Secrets([os.environ], [sys.argv]).hidden(message))), file=sys.stderr)
