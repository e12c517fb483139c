"""Switches torch.compile and activation checkpointing off, so that every probe can run."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.wrapping import around, pass_through


class Eager(Intervention):
    allows_compiling = False

    def install(self) -> None:
        checkpointing = importlib.import_module("torch.utils.checkpoint")
        own_options = set(inspect.signature(checkpointing.checkpoint).parameters) | {"preserve_rng_state"}

        @around("checkpoint", checkpointing)
        def checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            return pass_through(
                function, *args, **{name: value for name, value in kwargs.items() if name not in own_options}
            )
