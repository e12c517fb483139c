"""The record of what a run tried to do to files. The keeper and the run's Python processes append to one file."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator
from typing import Literal, NamedTuple, NoReturn

from convcheck.sandbox.actions import NO_SPACE, Action, Refused
from convcheck.sandbox.mailbox import Mailbox
from convcheck.sandbox.policy import Policy, is_within

Kind = Literal["changed", "refused", "full", "wrote", "loaded", "used"]
"""A path was "changed" in the view. "wrote" and "loaded" are of paths under `writable`, and a cache was "used"."""


class Entry(NamedTuple):
    kind: Kind
    path: str
    reason: str = ""


class Journal:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._file = Mailbox(policy.scratch).journal
        self._noted: set[Entry] = set()
        self.temporary: set[str] = set()
        """What the run has made in shared temporary folders, and has not removed."""

    def entries(self) -> list[Entry]:
        """A line that a kill or a full disk cut short is left out."""
        entries = []
        for line in self._file.read_text(encoding="utf-8").splitlines() if self._file.exists() else []:
            with contextlib.suppress(ValueError):
                entries.append(Entry(*json.loads(line)))
        return entries + [entry for entry in self._noted.difference(entries) if entry.kind in ("refused", "full")]

    @contextlib.contextmanager
    def redirecting(self, action: Action, path: str) -> Iterator[None]:
        """Around the work that makes a path private. If that fails, the program's call fails too."""
        try:
            yield
        except Refused as why:
            self.refuse(path, str(why))
        except OSError as error:
            if error.errno not in NO_SPACE:
                self.refuse(path, f"no private copy could be made ({error.strerror})")
            self._note("full", path)
            raise
        if action == "unlink" and not shutil.disk_usage(self._policy.scratch).free:
            self._note("full", path)  # a program that tidies up after a failed write would leave no sign of it
        if action != "enter":
            self._note("changed", path)

    def refuse(self, path: str, reason: str) -> NoReturn:
        self._note("refused", path, reason)
        raise PermissionError(errno.EACCES, "convcheck refused this write. To allow it, pass --writable", path)

    def real_write(self, action: Action, path: str) -> None:
        if action == "enter":
            return
        if self._is_writable(path):
            self._note("wrote", path)
        elif area := self._policy.area_of(path):
            self._note("used", area)
        elif entry := self._policy.new_temporary(path):
            self._note("used", os.path.dirname(entry))
            if not os.path.lexists(entry):
                self.temporary.add(entry)
            elif action == "unlink" and entry == path:  # a DataLoader makes and removes one for each tensor
                self.temporary.discard(entry)

    def loading(self, path: str) -> None:
        if self._is_writable(path := os.path.realpath(path)):
            self._note("loaded", path)

    def _is_writable(self, path: str) -> bool:
        is_ours = any(is_within(path, area) for area in [*self._policy.own, *self._policy.caches])
        return not is_ours and any(is_within(path, area) for area in self._policy.writable)

    def _note(self, kind: Kind, path: str, reason: str = "") -> None:
        if (entry := Entry(kind, path, reason)) not in self._noted:
            self._noted.add(entry)
            with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(entry) + "\n")
