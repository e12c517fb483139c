"""A view made of symbolic links, for machines where only Python's own calls can be observed.

The run works in `VIEW/home/me`, which shows `/home/me`. A file or folder that has no private copy yet is a
*placeholder*: a link to the real one. Before a call changes anything, `prepare` follows its path, and replaces each
link that would lead the call out of the view.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from convcheck.sandbox.linux import AT_FDCWD
from convcheck.sandbox.policy import Policy, is_within
from convcheck.sandbox.scratch import NO_SPACE
from convcheck.sandbox.view import (
    CHANGES_A_FILE,
    Action,
    copy_file,
    follow_links,
    is_folder,
    link_target,
    looks_like_folder,
    temporary_beside,
)

# A placeholder's target begins with this. Ordinary links do not use this prefix, and it survives a rename.
_PLACEHOLDER = "/./"
_KEEPS_LAST_LINK = ("create", "unlink", "rmdir")
_RENAME_EXCHANGE = 2

_MAX_ENTRIES = 3000
_MAX_FOLDER_ENTRIES = 500
_MAX_COPY_BYTES = 256 * 1024
_UNEXPANDED_NAMES = (".git", ".hg", "node_modules", "site-packages")
GENERATED_FOLDER_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".convcheck")
"""A folder with one of these entries is a Python environment, a cache or convcheck's output, and not source code."""


class LinkView:
    def __init__(self, policy: Policy) -> None:
        self.root, self._policy = policy.view, policy
        self._made: list[str] = []

    def build(self, cwd: str) -> None:
        """Expand the folders under `cwd` and copy their small files, since a link does not behave like a file."""
        os.symlink(_placeholder_for("/"), self.root)
        if not self.holds(self.prepare("enter", self.root + cwd)):
            return  # the working folder is writable
        self._link_missing_writable_paths()
        budget, waiting = _MAX_ENTRIES, deque([self.root + cwd])
        while waiting:
            folder = waiting.popleft()
            names = sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else []
            for entry in (os.path.join(folder, name) for name in names):
                if not (real := _placeholder_target(entry)) or not self.shows(real):
                    continue
                try:
                    if budget > 0 and (size := _size_if_expanded(real)) is not None:
                        self._expand(entry, real)
                        waiting.append(entry)
                        budget -= size + 1
                    elif _is_worth_copying(real, len(names)):
                        copy_file(real, entry)
                except OSError as error:  # an unreadable or just removed entry is left as the program would find it
                    if error.errno in NO_SPACE:
                        raise

    def _link_missing_writable_paths(self) -> None:
        """Link writable paths that do not exist yet. Otherwise a relative path would create them inside the view."""
        for path in self._policy.writable:
            if os.path.lexists(path):
                continue
            with contextlib.suppress(OSError):
                for folder in [*reversed(Path(path).parents), *([Path(path)] if looks_like_folder(path) else [])]:
                    if not os.path.exists(folder):
                        os.mkdir(folder)
                        self._made.append(str(folder))
                parent = self.prepare("enter", self.root + os.path.dirname(path))
                os.makedirs(parent, exist_ok=True)
                if self.holds(parent):
                    os.symlink(_placeholder_for(path), os.path.join(parent, os.path.basename(path)))

    def remove_unused_folders(self) -> None:
        for folder in reversed(self._made):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def holds(self, place: str) -> bool:
        """Whether the place is inside the view's folder."""
        return is_within(place, self.root)

    def shows(self, real: str) -> bool:
        """Whether this real path must be reached through the view, because it is guarded or contains a guarded one."""
        leads_to_guarded = real == "/dev" or real in self._policy.temporary
        return (leads_to_guarded or not self._policy.is_real(real)) and not is_within(real, self._policy.scratch)

    def locate(self, path: str) -> str:
        return self.root + path

    def prepare(self, action: Action, place: str) -> str:
        """Replace each link that would lead the action out of the view. Return where the path then leads."""

        def read_link(entry: str, remaining: deque[str]) -> str | None:
            if (target := link_target(entry)) is None:
                return None
            if self.holds(entry) and (real := _placeholder_target(entry)):
                return None if self._replace_placeholder(entry, real, action, remaining) else target
            if not remaining and action in _KEEPS_LAST_LINK:
                return None
            if self.holds(entry) and os.path.isabs(target) and self.shows(target):
                return self._point_into_view(entry, target)
            return target

        try:
            return follow_links(place, read_link)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            return place  # the call will fail by itself

    def copy_all(self, place: str) -> None:
        """Copy each placeholder under a place that is about to leave the view, where it would link to a real file."""
        if real := _placeholder_target(place):
            self._replace_placeholder(place, real, "write", deque())
        for name in os.listdir(place) if is_folder(place) else ():
            self.copy_all(os.path.join(place, name))

    def _replace_placeholder(self, entry: str, real: str, action: Action, rest: deque[str]) -> bool:
        """Replace a placeholder as far as the action needs. Return whether this entry now stays in the view."""
        if not rest and action in ("create", "unlink"):
            return True
        if not self.shows(real):
            return False
        if os.path.isdir(real):
            self._expand(entry, real, rest)
        elif not os.path.lexists(real):
            os.unlink(entry)
        elif not os.path.isfile(real):
            return False  # a pipe or a device
        elif not rest and action in CHANGES_A_FILE:
            copy_file(real, entry, content=action != "truncate")
        return True

    def _expand(self, folder: str, real: str, known: Iterable[str] = ()) -> None:
        """Replace a placeholder with a folder of placeholders. If `real` cannot be listed, try the `known` names."""
        try:
            names = os.listdir(real)
        except PermissionError:
            names = [name for name in known if name not in ("", ".", "..") and os.path.lexists(f"{real}/{name}")]
        draft = temporary_beside(folder)
        os.mkdir(draft)
        for name in set(names):
            source = os.path.join(real, name)
            os.symlink(link_target(source) or _placeholder_for(source), os.path.join(draft, name))
        if _placeholder_target(f"{draft}/HEAD") and os.path.isfile(f"{real}/HEAD"):  # git rejects a HEAD that is a link
            copy_file(f"{real}/HEAD", f"{draft}/HEAD")
        _swap(draft, folder)

    def _point_into_view(self, link: str, target: str) -> str:
        draft = temporary_beside(link)
        os.symlink(self.root + target, draft)
        os.replace(draft, link)
        return self.root + target


def _placeholder_for(real: str) -> str:
    return _PLACEHOLDER + real.lstrip("/")


def _placeholder_target(place: str) -> str:
    """Return the real path that a placeholder stands for, or "" if the place is not a placeholder."""
    target = link_target(place) or ""
    return "/" + target.removeprefix(_PLACEHOLDER) if target.startswith(_PLACEHOLDER) else ""


def _swap(folder: str, link: str) -> None:
    """Put the folder in the link's place, if possible in one step, since other processes may be reading there."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(AT_FDCWD, os.fsencode(folder), AT_FDCWD, os.fsencode(link), _RENAME_EXCHANGE) == 0:
        os.unlink(folder)
    else:
        os.unlink(link)
        os.rename(folder, link)


def _is_worth_copying(path: str, neighbours: int) -> bool:
    # Python imports a linked script's modules from beside the link's target, so their `__file__` would leave the view.
    wanted = neighbours <= _MAX_FOLDER_ENTRIES or path.endswith((".py", ".sh"))
    return wanted and os.path.isfile(path) and os.path.getsize(path) <= _MAX_COPY_BYTES


def _size_if_expanded(path: str) -> int | None:
    """Return the number of entries of a folder that `build` should expand, and None for anything else."""
    if os.path.basename(path) in _UNEXPANDED_NAMES:
        return None
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        names = {entry.name for entry in itertools.islice(entries, _MAX_FOLDER_ENTRIES + 1)}
        if len(names) <= _MAX_FOLDER_ENTRIES and names.isdisjoint(GENERATED_FOLDER_MARKERS):
            return len(names)
    return None
