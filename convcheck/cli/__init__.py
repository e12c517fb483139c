"""The command line. Each command imports what it needs when it runs, which keeps --help quick."""

from __future__ import annotations

import io
import os
import signal
import sys
import traceback
import warnings
from typing import Any, NoReturn

import typer

from convcheck.cli import run
from convcheck.cli.app import app
from convcheck.core.ci_commands import defused
from convcheck.core.errors import ConvcheckError, ConvcheckWarning, Exit
from convcheck.core.secrets import Secrets
from convcheck.sandbox.policy import cache_home

# `git bisect run` skips a commit on 125, and stops on 128 and above.
_FOR_BISECT = {Exit.USAGE: 125, Exit.UNJUDGED: 125, Exit.NOTHING_RAN: 125}
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for number in _ENDING_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, _interrupt)
    _show_own_warnings_plainly()
    # Otherwise matplotlib leaves its settings folder and its font list in the home folder.
    os.environ.setdefault("MPLCONFIGDIR", f"{cache_home(os.environ)}/convcheck/matplotlib")
    code = _exit_code()
    sys.exit(_FOR_BISECT.get(code, code) if "--bisect" in sys.argv else code)  # type: ignore[call-overload]


def _show_own_warnings_plainly() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, ConvcheckWarning):
            _complain(str(message))
        else:
            usual(message, category, *place, **more)

    warnings.simplefilter("always", ConvcheckWarning)
    warnings.showwarning = show


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut short the clean-up and the reports, which take a moment.
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _exit_code() -> int:
    try:
        app(prog_name="convcheck")
    except SystemExit as stop:
        # A mistyped option ends the command before it has begun, while typer is handling its usage error.
        is_reporting = sys.argv[1:2] in (["run"], ["compare"])
        if stop.code == Exit.USAGE and is_reporting and not isinstance(stop.__context__, typer.Exit):
            run.retire_old_reports(sys.argv[2:])
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except ConvcheckError as error:
        _complain(str(error))
        return error.exit_code
    except Exception as error:
        if os.environ.get("CONVCHECK_DEBUG"):
            traceback.print_exc()
        advice = "Please report this, with the output of the same command under CONVCHECK_DEBUG=1."
        _complain(f"convcheck itself broke: {type(error).__name__}: {error}\n{advice}")
        return Exit.UNJUDGED
    return Exit.PASSED


def _complain(message: str) -> None:
    from convcheck.report.text import printable

    print(defused(printable(Secrets([os.environ], [sys.argv]).hidden(message))), file=sys.stderr)
