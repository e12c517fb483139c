"""Distinguishes the user's source files from library files, so that a report can name a line that the user can edit."""

from __future__ import annotations

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRAINER = f"{PACKAGE_FOLDER}train{os.sep}"


def is_installed(path: str) -> bool:
    """Return whether the file belongs to an installed package. Debian and Colab install into `dist-packages`."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_library_file(path: str) -> bool:
    """Return whether the file name of a stack frame is anything but the training program's own source.

    That covers installed packages, the standard library, generated code such as `<string>`, and convcheck itself. The
    built-in trainer counts as a training program. Only the path is examined, so it may come from another machine's log.
    """
    if path.startswith(_TRAINER):
        return False
    return is_installed(path) or "/lib/python3" in path or path.startswith(("<", PACKAGE_FOLDER))
