"""A private view of a program's working folder, so that what one run writes there no other run finds.

Folders are made anew, small files are copied, and all else is linked. The folders above are mirrored one level deep,
so that `../data` still leads to the data.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections import deque
from pathlib import Path

_MOST_ENTRIES = 3000
_MOST_IN_ONE_FOLDER = 500
_LARGEST_COPY = 256 * 1024
_LINKED_WHOLE = (".git", ".hg", "node_modules", "site-packages")
_MARKS_OF_LINKED_WHOLE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".convcheck")


class Mirror:
    def __init__(self, folder: Path, root: Path) -> None:
        folder = folder.resolve()
        self.cwd = root / folder.relative_to(folder.anchor)
        self.cwd.mkdir(parents=True)
        self._root = root
        self._folders: list[Path] = []
        for real, private in zip(folder.parents, self.cwd.parents, strict=False):
            self._folders.append(private)
            with contextlib.suppress(OSError):
                for name in os.listdir(real):
                    with contextlib.suppress(FileExistsError):
                        os.symlink(real / name, private / name)
        self._fill(folder)
        self._before = self._state()

    def _fill(self, top: Path) -> None:
        budget = _MOST_ENTRIES
        waiting = deque([(top, self.cwd, os.listdir(top))])
        while waiting:
            real, private, names = waiting.popleft()
            self._folders.append(private)
            for name in sorted(names):
                source, target = real / name, private / name
                inside = _listing(source) if budget > 0 else None
                with contextlib.suppress(OSError):  # unreadable or just removed: the program would find it so too
                    if inside is not None:
                        target.mkdir()
                        waiting.append((source, target, inside))
                        budget -= len(inside) + 1
                    elif len(names) <= _MOST_IN_ONE_FOLDER and _is_small_file(source):
                        shutil.copy2(source, target)
                    else:
                        target.symlink_to(source)

    def _state(self) -> dict[str, int]:
        state = {}
        for folder in self._folders:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    is_file = entry.is_file(follow_symlinks=False)
                    state[entry.path] = entry.stat(follow_symlinks=False).st_mtime_ns if is_file else 0
        return state

    def written(self) -> list[str]:
        changed = [path for path, stamp in self._state().items() if self._before.get(path) != stamp]
        return sorted(os.path.relpath(path, self.cwd) for path in changed if not path.endswith("__pycache__"))


def _is_small_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and path.stat().st_size <= _LARGEST_COPY


def _listing(path: Path) -> list[str] | None:
    """The names in a folder that is to be made anew. None for anything else."""
    if path.is_symlink() or path.name in _LINKED_WHOLE:
        return None
    try:
        with os.scandir(path) as entries:
            names = [entry.name for entry in itertools.islice(entries, _MOST_IN_ONE_FOLDER + 1)]
    except OSError:
        return None
    return None if len(names) > _MOST_IN_ONE_FOLDER or set(names) & set(_MARKS_OF_LINKED_WHOLE) else names
