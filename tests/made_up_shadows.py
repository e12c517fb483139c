"""Made-up events of the shadow step."""

from convcheck.trace.shadow_events import Deviation, LostChange, Place

BF16 = 2.0**-8
"""Its roundoff."""


def place(line=12, operator="aten.mul", phase="forward", module="head"):
    return Place(operator=operator, phase=phase, module=module, source=f"train.py:{line}")


def deviation(error, **fields):
    """Unless `fields` say otherwise, a line of the forward rounds a matmul's operand to bf16."""
    usual = {"step": 1, "phase": "forward", "sink": "operand", "subject": "aten.mm", "dtype": "bfloat16"}
    return Deviation(error=error, **usual | {"explained": 0.0, "rounded": place()} | fields)


def lost_change(lost, **fields):
    """Unless `fields` say otherwise, the only change that the optimizer makes to bf16 weights."""
    usual = {"step": 1, "tensor": "head.bias", "role": "weights", "dtype": "bfloat16", "share": 1.0}
    return LostChange(lost=lost, **usual | {"place": place(30, "aten.add_", "optimizer", None)} | fields)
