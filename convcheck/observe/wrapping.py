"""Wraps the few functions of torch's that have no hook."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch

from convcheck.core.errors import own_fault
from convcheck.observe import private
from convcheck.trace.folder import FAULT
from convcheck.trace.watch import RUN_VARIABLE


def around(name: str, *owners: Any) -> Callable[[Callable[..., Any]], None]:
    """Replaces the owners' function of that name by the decorated one, which gets the original as first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)
        guarded, passed_on = entry_point(wrapper), functools.partial(pass_through, original)

        @uncompiled
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return guarded(passed_on, *args, **kwargs)

        for owner in owners:
            setattr(owner, name, wrapped)

    return replace


Function = TypeVar("Function", bound=Callable[..., Any])
_THEIRS = "_convcheck_passes_it_on"


class Probing:
    active = False
    """A probe catches what goes wrong in it, and the run goes on."""


def pass_through(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls what the program would have called unwatched."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        setattr(error, _THEIRS, True)
        raise


def entry_point(function: Function) -> Function:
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


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, without the seconds that importing dynamo costs a process that never uses it."""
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

    _skip_frames_of(call)
    return cast(Function, call)


def _skip_frames_of(function: Callable[..., Any]) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
