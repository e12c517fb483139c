"""Where a run multiplied in fp8."""

from __future__ import annotations

from convcheck.core.formats import FP8_MANTISSA_BITS
from convcheck.trace.shadow_events import Fp8
from convcheck.trace.watch import Fp8Module


def fp8_modules(events: list[Fp8]) -> list[Fp8Module]:
    """Each module in whose own forward or backward that was, with the coarsest dtype of each."""
    dtypes: dict[tuple[str, bool], str] = {}
    operands = (operand for event in events for operand in event.operands)
    for operand in sorted(operands, key=lambda x: -FP8_MANTISSA_BITS[x.dtype]):
        if operand.matmul.module:
            dtypes[operand.matmul.module, operand.matmul.phase == "backward"] = operand.dtype
    names = sorted({name for name, _ in dtypes})
    return [Fp8Module(name, dtypes.get((name, False)), dtypes.get((name, True))) for name in names]
