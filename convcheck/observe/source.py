"""The line of the program that is running."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
from pathlib import Path
from types import FrameType

import torch

from convcheck.observe.wrapping import pass_through
from convcheck.sandbox.policy import SANDBOX_VARIABLE, view_in
from convcheck.trace.events import Call

_PACKAGE = Path(__file__).parent.parent
# The built-in trainer is a program like any other.
_OURS = (_PACKAGE / "observe", _PACKAGE / "runner")
_NOT_PROGRAMS = (*(f"{x}{os.sep}" for x in (torch.__path__[0], *_OURS)), "<frozen")
_ENGINE = torch.autograd.graph.__file__
_NUMERICS = f"{_PACKAGE / 'observe/numerics'}{os.sep}"
_PASSING_ON = (_NUMERICS, str(_PACKAGE / "observe/wrapping.py"))
_TORCH, _OBSERVER, _SHADOW = (
    f"{x}{os.sep}" for x in (torch.__path__[0], _PACKAGE / "observe", _PACKAGE / "observe/shadow")
)


def find_running_lines(within_backward: bool = False) -> tuple[str | None, str | None]:
    """The innermost line outside torch, as FILE:LINE; and if that is a library's, the user's line that called it.

    `within_backward` leaves out the line that called backward, which says nothing of the node that is running.
    """
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    if within_backward:
        frames = list(itertools.takewhile(lambda place: place[0] != _ENGINE, frames))
    outside = [(file, line) for file, line in frames if not file.startswith(_NOT_PROGRAMS)]
    if not outside:
        return None, None
    own = next((place for place in outside if "-packages" not in place[0]), outside[0])
    return file_and_line(*outside[0]), None if own == outside[0] else file_and_line(*own)


def find_running_call() -> Call | None:
    source, caller = find_running_lines()
    return Call(source=source, caller=caller) if source else None


def called_by_observer(own_frames: int = 0) -> bool:
    """Whether the running operator is one of the observer's measurements, which a dispatch mode sees too.

    `own_frames` are those of a mode outside the shadow step's folder.
    """
    frame: FrameType | None = sys._getframe(1 + own_frames)
    while frame and frame.f_code.co_filename.startswith((_TORCH, _SHADOW)):
        frame = frame.f_back
    # The observer passes the program's calls on through wrapping.py.
    return frame is not None and is_observers(frame) and not frame.f_code.co_filename.startswith(_PASSING_ON)


def is_observers(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_OBSERVER) and frame.f_code is not pass_through.__code__


def file_and_line(file: str, line: int) -> str:
    inside = file.removeprefix(os.getcwd() + os.sep)
    return f"{inside.removeprefix(view_in(os.environ.get(SANDBOX_VARIABLE, '')))}:{line}"
