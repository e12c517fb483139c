"""Notes which installed libraries a program imports, so that its later runs can have them preloaded."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from typing import Any

_LARGE = 5
"""Modules that an import must bring with it to be worth naming."""
_ALWAYS_PRELOADED = ("torch", "torch._dynamo", "convcheck")


def _is_installed(file: str | None) -> bool:
    return "site-packages" in (file or "") or "dist-packages" in (file or "")


def _a_library_is_loading() -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "<module>" and _is_installed(code.co_filename) and frame.f_globals["__name__"] != "__main__":
            return True
    return False


class Imports:
    """A finder that finds nothing. It sees lazy imports too, which are most of what transformers costs."""

    def __init__(self) -> None:
        self._sizes: Counter[str] = Counter()
        self._outermost = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if not _a_library_is_loading():
            self._outermost = name
        self._sizes[self._outermost] += 1

    def large(self) -> list[str]:
        names = (name for name, size in self._sizes.items() if size >= _LARGE and not name.startswith("convcheck."))
        installed = (name for name in names if _is_installed(getattr(sys.modules.get(name), "__file__", None)))
        return [name for name in installed if name not in _ALWAYS_PRELOADED]
