"""Lays out a run's view: the folders down to its working folder, and the near part of what that holds.

A placeholder is a link, which programs can tell from a folder or a file. So near folders are made anew, and their small
files copied. Where a folder gets an overlay, nothing below it needs either.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import deque

from convcheck.observe.file_guard import NO_SPACE
from convcheck.observe.view import View, original, placeholder_for

_MOST_ENTRIES = 3000
_MOST_IN_ONE_FOLDER = 500
_LARGEST_COPY = 256 * 1024
_LINKED_WHOLE = (".git", ".hg", "node_modules", "site-packages")
_MARKS_OF_LINKED_WHOLE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".convcheck")


def lay_out(view: View, cwd: str) -> None:
    os.symlink(placeholder_for("/"), view.root)
    view.prepare("enter", view.root + cwd)
    budget = _MOST_ENTRIES
    waiting = deque([view.root + cwd])
    while waiting:
        folder = waiting.popleft()
        names = sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else []
        for entry in (os.path.join(folder, name) for name in names):
            if not (real := original(entry)) or not view.shows(real):
                continue
            try:
                if budget > 0 and (size := _size_if_near(real)) is not None:
                    view.expand(entry, real)
                    waiting.append(entry)
                    budget -= size + 1
                elif _is_worth_copying(real, len(names)):
                    view.copy(entry, real)
            except OSError as error:  # unreadable or just removed: the program would find it so too
                if error.errno in NO_SPACE:
                    raise


def _is_worth_copying(path: str, neighbours: int) -> bool:
    # Python looks for a script's modules, and so finds their `__file__`, beside the target of a link.
    wanted = neighbours <= _MOST_IN_ONE_FOLDER or path.endswith((".py", ".sh"))
    return wanted and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_COPY


def _size_if_near(path: str) -> int | None:
    """How many entries a folder has that is to be made anew. None for anything else."""
    if os.path.basename(path) in _LINKED_WHOLE:
        return None
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        names = {entry.name for entry in itertools.islice(entries, _MOST_IN_ONE_FOLDER + 1)}
        if len(names) <= _MOST_IN_ONE_FOLDER and names.isdisjoint(_MARKS_OF_LINKED_WHOLE):
            return len(names)
    return None
