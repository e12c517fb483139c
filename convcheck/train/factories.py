"""Loads a model or data factory that a recipe names as `module:function`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any


class RecipeError(Exception):
    """A mistake in the recipe that shows only once torch and the user's code are loaded."""


def load_factory(reference: str) -> Callable[..., Any]:
    """Import the function. The module may be a dotted name or a path, relative to the working folder."""
    module_name, _, function = reference.rpartition(":")
    folder, stem = os.path.split(module_name.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    sys.dont_write_bytecode = True
    try:
        module = importlib.import_module(stem)
    except ModuleNotFoundError as error:
        raise RecipeError(f"`{reference}` cannot be imported from {os.getcwd()}: {error}.") from None
    found: Callable[..., Any] | None = getattr(module, function, None)
    if not callable(found):
        raise RecipeError(f"`{reference}`: {module.__file__} has no function `{function}`.")
    return found
