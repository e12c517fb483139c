"""Records which large libraries a program imports, so that a fork server can preload them for its later runs."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from typing import Any

from convcheck.core.frames import is_installed

_MIN_MODULES = 5
"""An import is worth preloading if it loads at least this many modules."""
_ALWAYS_PRELOADED = ("torch", "torch._dynamo", "convcheck")


class ImportCounter:
    """A `sys.meta_path` finder that counts the modules each import loads, including transformers' costly lazy ones."""

    def __init__(self) -> None:
        self._module_counts: Counter[str] = Counter()
        self._outermost = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if not _is_library_being_imported():
            self._outermost = name
        self._module_counts[self._outermost] += 1

    def list_large_imports(self) -> list[str]:
        return [
            name
            for name, count in self._module_counts.items()
            if count >= _MIN_MODULES
            and name not in _ALWAYS_PRELOADED
            and not name.startswith("convcheck.")
            and is_installed(getattr(sys.modules.get(name), "__file__", None) or "")
        ]


def _is_library_being_imported() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "<module>" and is_installed(code.co_filename) and frame.f_globals["__name__"] != "__main__":
            return True
    return False


IMPORTS = ImportCounter()
