"""Tells an exception in convcheck's own code from one that only passes through it on its way to the program."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from convcheck.core.errors import own_fault
from convcheck.trace.folder import FAULT
from convcheck.trace.watch import RUN_VARIABLE

Function = TypeVar("Function", bound=Callable[..., Any])
_THEIRS = "_convcheck_passes_it_on"


class Probing:
    active = False
    """A probe catches what goes wrong in it, and the run goes on."""


def theirs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls what the program would have called unwatched."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        setattr(error, _THEIRS, True)
        raise


def ours(function: Function) -> Function:
    """For each function by which the program enters convcheck."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # A GPU reports an earlier kernel's error to whoever waits for it next. A full disk is nobody's bug.
            elsewhere = type(error).__name__ == "AcceleratorError" or isinstance(error, OSError)
            if elsewhere or Probing.active or hasattr(error, _THEIRS) or RUN_VARIABLE not in os.environ:
                raise
            _give_up(error)

    return cast(Function, guarded)


def _give_up(error: Exception) -> NoReturn:
    """The process ends at once: a program that caught the exception would train on, with a trace that has holes."""
    traceback.print_exception(error)
    (Path(os.environ[RUN_VARIABLE]) / FAULT).write_text(own_fault(error), encoding="utf-8", errors="backslashreplace")
    sys.stdout.flush()
    os._exit(70)
