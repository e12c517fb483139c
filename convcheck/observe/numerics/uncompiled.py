"""Keeps torch.compile from compiling convcheck's own functions when a compiled program calls them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from convcheck.observe.numerics import private

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, without the seconds that importing dynamo costs a process that never uses it."""
    if private.gone("quick start"):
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
