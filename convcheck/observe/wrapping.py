"""Wraps torch's functions with convcheck's code, without changing the program's exceptions or compiled graphs.

An exception may come from convcheck or from the program's own call, and only the program's may reach its `except`
clauses. `entry_point` and `pass_through` distinguish the two. `uncompiled` keeps torch.compile from compiling
convcheck's functions. `around` patches a function with all three.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch

from convcheck.core.errors import describe_internal_error
from convcheck.observe import private
from convcheck.trace.folder import FAULT
from convcheck.trace.run_plan import RUN_VARIABLE

Function = TypeVar("Function", bound=Callable[..., Any])
_RAISED_FOR_PROGRAM = "_convcheck_raised_for_program"


class Probing:
    """Marks a `with` block as a probe's work. The observer records none of it, and the probe handles its exceptions."""

    active = False

    def __enter__(self) -> None:
        self._was_active, Probing.active = Probing.active, True

    def __exit__(self, *exception: object) -> None:
        Probing.active = self._was_active


def around(name: str, *owners: Any) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that replaces the function `name` of each owner, which is a module or a class.

    The decorated function receives the original function, followed by the program's arguments.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)
        guarded, call_original = entry_point(wrapper), functools.partial(pass_through, original)

        @uncompiled
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return guarded(call_original, *args, **kwargs)

        for owner in owners:
            setattr(owner, name, wrapped)

    return replace


def module_hook(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a module's forward hook. It does nothing while torch.compile traces, or it would split the graph."""
    guarded = uncompiled(entry_point(function))

    def hook(*args: Any) -> Any:
        return None if torch.compiler.is_compiling() else guarded(*args)

    return hook


def pass_through(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that the program would also make without convcheck, and mark its exceptions as the program's."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        setattr(error, _RAISED_FOR_PROGRAM, True)
        raise


def entry_point(function: Function) -> Function:
    """Decorate a function through which the program enters convcheck, so that a bug in convcheck ends the run."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # A CUDA error surfaces in whichever code synchronises next, and a full disk is not a bug in convcheck.
            is_external = type(error).__name__ == "AcceleratorError" or isinstance(error, OSError)
            if is_external or Probing.active or hasattr(error, _RAISED_FOR_PROGRAM) or RUN_VARIABLE not in os.environ:
                raise
            _exit_with_internal_error(error)

    return cast(Function, guarded)


def _exit_with_internal_error(error: Exception) -> NoReturn:
    """Exit without raising, because a program that caught the exception would continue with an incomplete trace."""
    traceback.print_exception(error)
    (Path(os.environ[RUN_VARIABLE]) / FAULT).write_text(
        describe_internal_error(error), encoding="utf-8", errors="backslashreplace"
    )
    sys.stdout.flush()
    os._exit(70)


def uncompiled(function: Function) -> Function:
    """Act as `torch.compiler.disable`, but without spending seconds to import dynamo if the program never uses it."""
    if private.find_missing("quick start"):
        return cast(Function, torch.compiler.disable(function))
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not disabled:
            if not hasattr(sys.modules.get("torch._dynamo"), "disable"):
                return function(*args, **kwargs)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    skip_frames_of(call)
    return cast(Function, call)


def raise_if_from_signal_handler(error: Exception) -> None:
    """Call this before containing an error. The program's signal handler may raise while convcheck's code runs."""
    handlers = [getattr(x, "func", x) for x in map(signal.getsignal, signal.valid_signals()) if callable(x)]
    codes = {getattr(x, "__code__", None) or getattr(type(x).__call__, "__code__", None) for x in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def skip_frames_of(function: Callable[..., Any], with_callees: bool = True) -> None:
    """Keep torch.compile from compiling the function by itself. It can still be inlined into a graph."""
    if private.find_missing("quick start"):
        return
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    of_callees = skip if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, of_callees))
