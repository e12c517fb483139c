"""How large an error is, and which operator is to blame for it."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from convcheck.core.formats import FORMATS, name_of
from convcheck.observe.measure import norm
from convcheck.observe.shadow.sites import Site
from convcheck.observe.shadow.store import Blame, Shadow
from convcheck.observe.tensors import HALF, dtype_name
from convcheck.trace.watch import SHADOW_OVER_MATMULS, SHADOW_ROUNDOFFS

_MAGNIFIES = 3
"""An operator whose output is this many times farther off than its inputs has magnified their error."""
_STANDS_OUT = 2
"""A magnified error that has been diluted is followed while it is this many times that of the other inputs."""
_ORDINARY = 0.75
"""Roundoffs. One rounding moves a tensor by about 0.4, and a few operators in a row by this much."""
_ADDS = 1.1
"""An operator whose output is this much farther off than its inputs has rounded on its own account."""


def roundoff(dtype: torch.dtype) -> float:
    return FORMATS[name_of(dtype_name(dtype))].roundoff


def distance(real: torch.Tensor, exact: torch.Tensor, least_size: float = 0.0) -> float:
    """Relative to the exact value's norm. It is infinite if the real value is not finite where the exact one is."""
    gap, size = float(norm(real - exact)), float(norm(exact))
    if not math.isfinite(gap + size) or not size:
        finite = exact.isfinite()
        if not real[finite].isfinite().all():
            return math.inf
        real, exact = real[finite].double(), exact[finite].double()  # a mask's constant overflows when squared
        gap, size = float((real - exact).norm()), float(exact.norm())
    return gap / max(size, least_size, gap) if gap else 0.0


def blamed(
    dtype: torch.dtype, error: float, explained: Callable[[], float], inputs: list[Shadow], here: Callable[[], Site]
) -> Blame | None:
    """For an output of this dtype, from its inputs' shadows. `explained` gives what matmuls' rounding does to it."""
    inputs = sorted(inputs, key=lambda x: -x.error)
    inherited, before = (inputs[0].blame, inputs[0].error) if inputs else (None, 0.0)
    if inherited is None:
        if dtype not in HALF or not error:
            return None
        inherited, before = Blame(dtype, here()), 0.0
    if math.isinf(error):
        return inherited if math.isinf(before) else Blame(dtype if dtype in HALF else inherited.dtype, here())

    unit = roundoff(inherited.dtype)
    beside = max([_ORDINARY * unit, *(x.error for x in inputs[1:] if x.blame and not x.blame.magnified)])
    # What has overflowed may end as a finite number, and a wrong one.
    grew = error > _MAGNIFIES * max(before, unit) or math.isinf(before)
    if grew and error > max(SHADOW_ROUNDOFFS * unit, inherited.peak) and error > SHADOW_OVER_MATMULS * explained():
        return Blame(inherited.dtype, inherited.rounded, here(), error)
    if inherited.magnified and error > _STANDS_OUT * beside:
        return inherited
    if dtype in HALF and (error > _ADDS * before or inherited.magnified or math.isinf(before)):
        return Blame(dtype, here())
    return Blame(inherited.dtype, inherited.rounded)
