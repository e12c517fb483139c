"""Tells a real path that a program chose from one that it came by through its view.

The keeper does not see calls that only read, and cannot change what `readlink` answers. So a program can follow a
relative path out of the view, and then name the real file. Such a call cannot be redirected any more, only refused.
"""

from __future__ import annotations

import os

from convcheck.observe.view import View


class Provenance:
    def __init__(self, view: View) -> None:
        self._view = view
        self._chosen: set[str] = set()
        self._leaked: set[str] = set()

    def entered(self, start: str, path: str, place: str) -> None:
        """The program has opened a folder, and `place` is where its path led."""
        if not self._view.holds(os.path.join(start, path)) and not self.doubt(start, path):
            self._chosen.add(place)

    def read_link(self, path: str) -> None:
        if os.path.islink(path) and (self._view.holds(path) or _is_below(path, self._leaked)):
            real = os.path.realpath(path)
            if self._view.shows(real):
                self._leaked.add(real)

    def doubt(self, start: str, path: str) -> str:
        """Why the path may not be of the program's own choice. `start` is empty for an absolute one."""
        if not start:
            leaked = _is_below(os.path.normpath(path), self._leaked)
            return "it had resolved a link in its working folder to that real path" if leaked else ""
        if self._view.shows(start) and not _is_below(start, self._chosen):
            return "it used a relative path from a real folder that it was not seen to open by an absolute path"
        return ""


def _is_below(path: str, folders: set[str]) -> bool:
    while path not in folders and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path in folders
