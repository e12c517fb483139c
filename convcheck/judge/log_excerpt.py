"""The few lines of a program's log that tell why it ended, or where it hung."""

from __future__ import annotations

import itertools
import math
import os
import re
from pathlib import Path

_LOG_LINES = 15
_OF_A_STACK = 8
_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_TRAINER = f"{_PACKAGE}train{os.sep}"
"""In a built-in case it is the program, so its frames stay."""
_FORK_SERVER = f"{_PACKAGE}runner{os.sep}"
_LIBRARY = re.compile(rf"-packages/|/lib/python3|^<|^{re.escape(_PACKAGE)}")
_RANK = re.compile(r"^\[rank\d+\]: ")
_VIEW = re.compile(r"""(?<![^\s"'(=])/[^\s"']*?/convcheck-\w+/view(?=/)""")
"""What a view of links puts before a real path."""
_EXCEPTION_CONTEXT, _LAST_WORDS = 6, 3
"""Lines that are kept before the first line of a long exception, and at the very end of its log."""


def excerpt(text: str) -> str:
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n") if line.strip()]
    # torchrun ends with a long summary of its own. The first rank to fail has the cause.
    if tagged := [match[0] for line in lines if (match := re.match(r"\[rank\d+\]:(?= Traceback)", line))]:
        lines = [line for line in lines if line.startswith(f"{tagged[0]} ")]
    lines = _without_library_frames([_VIEW.sub("", line[:2000]) for line in lines])
    if dumps := [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]:
        stacks = [lines[start:end] for start, end in zip(dumps, [*dumps[1:], len(lines)], strict=True)]
        # A launcher, an idle thread and a rank that waits for another are all deep inside libraries.
        nearest = min(reversed(stacks), key=_depth_in_libraries)
        nearest = list(itertools.takewhile(lambda line: _FORK_SERVER not in line, nearest))
        lines = lines[max(dumps[0] + _OF_A_STACK - _LOG_LINES, 0) : dumps[0]] + nearest[:_OF_A_STACK]
    return "\n".join(f"  {line[:300]}" for line in _shortened(lines))


def _depth_in_libraries(stack: list[str]) -> float:
    """The calls between the program's own code and where the stack was taken. Its innermost comes first."""
    files = (match[1] for line in stack if (match := re.match(r'  File "(.*)", line', line)))
    own = (at for at, file in enumerate(files) if file.startswith(_TRAINER) or not _LIBRARY.search(file))
    return next(own, math.inf)


def _shortened(lines: list[str]) -> list[str]:
    """The last lines. Where an exception's message would fill them, its start and the place that raised it too."""
    at = _last_exception(lines)
    if at is None or max(at - 2, 0) >= len(lines) - _LOG_LINES:
        return lines[-_LOG_LINES:]
    start = max(at - _EXCEPTION_CONTEXT, 0)
    end = start + _LOG_LINES - _LAST_WORDS - 1
    if len(lines) - start <= _LOG_LINES:
        return lines[start:]
    return [*lines[start:end], f"[{len(lines) - end - _LAST_WORDS} lines left out]", *lines[-_LAST_WORDS:]]


def _last_exception(lines: list[str]) -> int | None:
    """The first line of its message. Those that Python ignores, as in an exit hook, are no cause of death."""
    found, in_traceback, previous = None, False, ""
    for at, line in enumerate(lines):
        body = _RANK.sub("", line)
        if body == "Traceback (most recent call last):":
            in_traceback = not previous.startswith("Exception ignored")
        elif in_traceback and not body.startswith(" "):
            found, in_traceback = at, False
        previous = body
    return found


def _without_library_frames(lines: list[str]) -> list[str]:
    """Those of torch and of convcheck's hooks would push the program's own line out of sight."""
    kept, hiding = [], False
    for line in lines:
        body = _RANK.sub("", line)
        if frame := re.match(r'  File "(.*)", line \d+, in ', body):
            hiding = "-packages/" in frame[1] or frame[1].startswith(("<frozen", _PACKAGE))
            hiding = hiding and not frame[1].startswith(_TRAINER)
        elif not body.startswith("    "):
            hiding = False
        if not hiding:
            kept.append(line)
    return kept
