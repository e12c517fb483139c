"""Patches a library's module as the program imports it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, Callable[[ModuleType], None]] = {}
        self.contexts: dict[str, Callable[[], AbstractContextManager[None]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (name not in self.patches and name not in self.contexts) or name in self._searching:
            return None
        # All other finders are asked, because an editable install is found by a finder of its own.
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                with self.contexts.get(name, nullcontext)():
                    load(module)
                if patch := self.patches.get(name):
                    patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


_FINDER = _Finder()


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    _FINDER.patches[name] = patch
    _install_finder()


def during_import(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    _FINDER.contexts[name] = context
    _install_finder()


def _install_finder() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
