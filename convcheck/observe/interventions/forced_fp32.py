"""Switches autocast and GradScaler off."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from convcheck.numerics.blame import theirs
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.wrapping import around


class ForcedFp32(Intervention):
    def install(self) -> None:
        _switch_off(torch.autocast)
        _switch_off(torch.amp.GradScaler)


def _switch_off(kind: type) -> None:
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]

    @around("__init__", kind)
    def disabled(original: Any, *args: Any, **kwargs: Any) -> None:
        original(**{**theirs(signature.bind, *args, **kwargs).arguments, "enabled": False})
