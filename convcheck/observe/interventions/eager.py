"""Switches torch.compile, graphed callables and activation checkpointing off, so that every probe can run."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.wrapping import around, pass_through


class Eager(Intervention):
    allows_compiling = False

    def __init__(self, keeps_checkpointing: bool) -> None:
        self._keeps_checkpointing = keeps_checkpointing

    def install(self) -> None:
        checkpointing = importlib.import_module("torch.utils.checkpoint")
        own_options = set(inspect.signature(checkpointing.checkpoint).parameters) | {"preserve_rng_state"}

        @around("checkpoint", checkpointing)
        def checkpoint(original: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._keeps_checkpointing:
                # The reentrant variant builds no graph for probes to read. An early stop skips modules' forward hooks.
                return original(function, *args, **kwargs | {"use_reentrant": False, "early_stop": False})
            if function is None:  # called as `@checkpoint(...)`, with options only
                return lambda decorated: decorated
            return pass_through(
                function, *args, **{name: value for name, value in kwargs.items() if name not in own_options}
            )

        @around("make_graphed_callables", torch.cuda, torch.cuda.graphs)
        def make_graphed_callables(original: Any, callables: Any, *args: Any, **kwargs: Any) -> Any:
            return callables
