"""Changes a program's own mixed-precision settings from outside, so that `convcheck fix` can prove them as remedies."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.wrapping import around, pass_through


class Bf16Autocast(Intervention):
    """Sets every autocast to bf16, and switches every GradScaler off. Explicit casts to fp16 stay as they are."""

    def install(self) -> None:
        override_arguments(torch.autocast, dtype=torch.bfloat16)
        override_arguments(torch.amp.GradScaler, enabled=False)


class InitialScale(Intervention):
    """Starts every GradScaler from this scale. `ForcedScaling` serves a program that has none."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def install(self) -> None:
        override_arguments(torch.amp.GradScaler, init_scale=self._scale)


def override_arguments(kind: type, **arguments: Any) -> None:
    """Make the class's constructor receive these arguments, whatever the program passes."""
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]

    @around("__init__", kind)
    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        original(**{**pass_through(signature.bind, *args, **kwargs).arguments, **arguments})
