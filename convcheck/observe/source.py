"""Finds the running line of the training program, and distinguishes the program's operators from the observer's.

Both are decided by the folder of each frame's file, so moving a file can change the answers without any error.
`tests/observe/test_source.py` checks both in a real run.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from convcheck.core.frames import is_library_file
from convcheck.observe.wrapping import pass_through
from convcheck.sandbox.policy import SANDBOX_VARIABLE, view_in
from convcheck.trace.events import Call

_TORCH = torch.__path__[0] + os.sep
_OBSERVER = f"{Path(__file__).parent}{os.sep}"
_NUMERICS = f"{_OBSERVER}numerics{os.sep}"
_FORK_SERVER = f"{Path(__file__).parent.parent / 'runner'}{os.sep}"
_NEVER_REPORTED = (_TORCH, _OBSERVER, _FORK_SERVER, contextlib.__file__, "<frozen")
_AUTOGRAD_ENGINE = torch.autograd.graph.__file__


def find_running_lines(within_backward: bool = False) -> tuple[str | None, str | None]:
    """Return the innermost line outside torch as FILE:LINE and, if it is a library's, the user's line that called it.

    With `within_backward`, the search stops at the autograd engine, because the line that called `backward()` does
    not identify the node that is running.
    """
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
    return choose_lines(itertools.takewhile(lambda x: x[0] != _AUTOGRAD_ENGINE, lines) if within_backward else lines)


def choose_lines(stack: Iterable[tuple[str, int]]) -> tuple[str | None, str | None]:
    """Do the same for any stack of files and line numbers, which starts with the innermost."""
    library_line = None
    for file, number in stack:
        if not file.startswith(_NEVER_REPORTED):
            if not is_library_file(file):
                line = _format_line(file, number)
                return (library_line, line) if library_line else (line, None)
            library_line = library_line or _format_line(file, number)
    return library_line, None


def list_program_lines() -> list[str]:
    """Return every line of the user's own files that is on the stack, the innermost first."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return [_format_line(file, line) for file, line in lines if not is_library_file(file)]


def find_running_call() -> Call | None:
    source, caller = find_running_lines()
    return Call(source=source, caller=caller) if source else None


def called_by_observer() -> bool:
    """Return whether the operator that the dispatch mode is handling is one of the observer's own measurements.

    Call this directly from `__torch_dispatch__`, because the search skips exactly one calling frame.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    # The interceptors in numerics/ compute on the program's behalf.
    return frame is not None and is_observer_frame(frame) and not frame.f_code.co_filename.startswith(_NUMERICS)


def is_observer_frame(frame: FrameType) -> bool:
    """Return whether the frame does the observer's own work, as opposed to passing on a call of the program's."""
    return frame.f_code.co_filename.startswith(_OBSERVER) and frame.f_code is not pass_through.__code__


def _format_line(file: str, number: int) -> str:
    """Return FILE:LINE, relative to the working directory and without the prefix of the file guard's view."""
    path = file.removeprefix(os.getcwd() + os.sep)
    return f"{path.removeprefix(view_in(os.environ.get(SANDBOX_VARIABLE, '')))}:{number}"
