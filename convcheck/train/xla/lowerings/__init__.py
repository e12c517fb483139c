"""The table from ATen operators to jax. torch's decompositions reduce other operators to the ones in it.

A lowering takes its operator's arguments, with jax arrays for tensors, and returns the operator's results. Its caller
casts each result to the dtype that torch gives it, so a lowering computes half precision in fp32 and does not round.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from convcheck.train.xla.lowerings import arithmetic, batch_norm, layout, matmul, pooling

Lowering = Callable[..., Any]

LOWERINGS: Mapping[Any, Lowering] = MappingProxyType(
    {
        op: lowering
        for family in (arithmetic, batch_norm, layout, matmul, pooling)
        for op, lowering in family.TABLE.items()
    }
)
