"""Records which large libraries a program imports, so that a fork server can preload them for its later runs."""

from __future__ import annotations

import sys
import traceback
from collections import Counter, defaultdict
from typing import Any

from convcheck.core.frames import is_installed

_MIN_MODULES = 5
"""An import is worth preloading if it loads at least this many modules."""
_ALWAYS_PRELOADED = ("torch", "torch._dynamo", "convcheck")


class ImportCounter:
    """A `sys.meta_path` finder that counts the modules each import loads, including transformers' costly lazy ones."""

    def __init__(self) -> None:
        self._module_counts: Counter[str] = Counter()
        self._dependencies: defaultdict[str, list[str]] = defaultdict(list)
        self._outermost = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if (importer := _find_importing_library()) is None:
            self._outermost = name
        elif _package_of(importer) == _package_of(self._outermost) != _package_of(name):
            self._dependencies[self._outermost].append(name)
        self._module_counts[self._outermost] += 1

    def list_large_imports(self) -> list[str]:
        return [name for name, count in self._module_counts.items() if count >= _MIN_MODULES and _can_preload(name)]

    def list_dependencies(self) -> dict[str, list[str]]:
        """Return the modules of other libraries that each large import was the first to load."""
        return {name: list(filter(_can_preload, self._dependencies[name])) for name in self.list_large_imports()}


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _can_preload(name: str) -> bool:
    is_loaded_anyway = name in _ALWAYS_PRELOADED or name.startswith("convcheck.")
    return not is_loaded_anyway and is_installed(getattr(sys.modules.get(name), "__file__", None) or "")


def _find_importing_library() -> str | None:
    """Return the innermost installed module that is being imported."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "<module>" and is_installed(code.co_filename) and frame.f_globals["__name__"] != "__main__":
            return str(frame.f_globals["__name__"])
    return None


IMPORTS = ImportCounter()
