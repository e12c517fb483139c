"""A view that is made of symbolic links, for machines where only Python's own calls can be seen.

The run works in `VIEW/home/me`, which shows `/home/me`. What the view has not made its own yet is a *placeholder*: a
link to the real file or folder. Before a call changes anything, `prepare` follows its path, and replaces each link that
would lead the call out of the view.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from convcheck.sandbox.actions import (
    CHANGES_A_FILE,
    MOST_LINKS,
    NO_SPACE,
    Action,
    copy_file,
    draft_beside,
    is_folder,
    link_target,
    looks_like_folder,
)
from convcheck.sandbox.policy import Policy, is_within

_PLACEHOLDER = "/./"  # how a placeholder's target begins. No one else spells a path so, and the mark survives a rename.
_KEEPS_LAST_LINK = ("create", "unlink", "rmdir")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_MOST_ENTRIES = 3000
_MOST_IN_ONE_FOLDER = 500
_LARGEST_COPY = 256 * 1024
_LINKED_WHOLE = (".git", ".hg", "node_modules", "site-packages")
_MARKS_OF_LINKED_WHOLE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".convcheck")


class LinkView:
    def __init__(self, policy: Policy) -> None:
        self.root, self._policy = policy.view, policy
        self._made: list[str] = []

    def build(self, cwd: str) -> None:
        """Programs can tell a link from a file, so near folders are made anew, and their small files are copied."""
        os.symlink(_placeholder_for("/"), self.root)
        if not self.holds(self.prepare("enter", self.root + cwd)):
            return  # the working folder is writable
        self._link_missing_writable_paths()
        budget, waiting = _MOST_ENTRIES, deque([self.root + cwd])
        while waiting:
            folder = waiting.popleft()
            names = sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else []
            for entry in (os.path.join(folder, name) for name in names):
                if not (real := _original(entry)) or not self.shows(real):
                    continue
                try:
                    if budget > 0 and (size := _size_if_near(real)) is not None:
                        self._expand(entry, real)
                        waiting.append(entry)
                        budget -= size + 1
                    elif _is_worth_copying(real, len(names)):
                        copy_file(real, entry)
                except OSError as error:  # unreadable or just removed: the program would find it so too
                    if error.errno in NO_SPACE:
                        raise

    def _link_missing_writable_paths(self) -> None:
        """Or a relative path would create them in the view."""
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
        return is_within(place, self.root)

    def shows(self, real: str) -> bool:
        leads_to_guarded = real == "/dev" or real in self._policy.temporary
        return (leads_to_guarded or not self._policy.is_real(real)) and not is_within(real, self._policy.scratch)

    def locate(self, path: str) -> str:
        return self.root + path

    def prepare(self, action: Action, place: str) -> str:
        """Returns where the absolute path then leads."""
        names, at, links = deque(place.split("/")), "/", 0
        while names:
            name = names.popleft()
            if name in ("", ".", ".."):
                at = os.path.dirname(at) if name == ".." else at
                continue
            entry = os.path.join(at, name)
            if (target := link_target(entry)) is None:
                at = entry
                continue
            if self.holds(entry) and (real := _original(entry)):
                if self._replace_placeholder(entry, real, action, names):
                    at = entry
                    continue
            elif not names and action in _KEEPS_LAST_LINK:
                return entry
            elif self.holds(entry) and os.path.isabs(target) and self.shows(target):
                target = self._point_into_view(entry, target)
            if (links := links + 1) > MOST_LINKS:
                return entry  # the call will fail by itself
            names.extendleft(reversed(target.split("/")))
            at = "/" if os.path.isabs(target) else at
        return at

    def copy_all(self, place: str) -> None:
        """For what is about to be moved out of the view, where a placeholder would be a link to the user's file."""
        if real := _original(place):
            self._replace_placeholder(place, real, "write", deque())
        for name in os.listdir(place) if is_folder(place) else ():
            self.copy_all(os.path.join(place, name))

    def _replace_placeholder(self, entry: str, real: str, action: Action, rest: deque[str]) -> bool:
        """Whether the call now stays in the view at this entry."""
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
        """Turns a placeholder into a folder of placeholders. `known` names are tried where it cannot be listed."""
        try:
            names = os.listdir(real)
        except PermissionError:
            names = [name for name in known if name not in ("", ".", "..") and os.path.lexists(f"{real}/{name}")]
        draft = draft_beside(folder)
        os.mkdir(draft)
        for name in set(names):
            source = os.path.join(real, name)
            os.symlink(link_target(source) or _placeholder_for(source), os.path.join(draft, name))
        if _original(f"{draft}/HEAD") and os.path.isfile(f"{real}/HEAD"):  # git takes no link for it
            copy_file(f"{real}/HEAD", f"{draft}/HEAD")
        _swap(draft, folder)

    def _point_into_view(self, link: str, target: str) -> str:
        draft = draft_beside(link)
        os.symlink(self.root + target, draft)
        os.replace(draft, link)
        return self.root + target


def _placeholder_for(real: str) -> str:
    return _PLACEHOLDER + real.lstrip("/")


def _original(place: str) -> str:
    """What a placeholder stands for. Empty for anything else."""
    target = link_target(place) or ""
    return "/" + target.removeprefix(_PLACEHOLDER) if target.startswith(_PLACEHOLDER) else ""


def _swap(folder: str, link: str) -> None:
    """Puts the folder in the link's place, if possible in one step, since other processes may be reading there."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, os.fsencode(folder), _AT_FDCWD, os.fsencode(link), _RENAME_EXCHANGE) == 0:
        os.unlink(folder)
    else:
        os.unlink(link)
        os.rename(folder, link)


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
