"""Made-up events of the shadow step."""

from made_up import evidence, healthy, rerun

from convcheck.judge.evidence import Purpose
from convcheck.trace.shadow_events import Deviation, LossInFp32, LostChange, Place, RoundingCost

BF16 = 2.0**-8
"""The unit roundoff of bf16."""


def place(line=12, operator="aten.mul", phase="forward", module="head"):
    return Place(operator=operator, phase=phase, module=module, source=f"train.py:{line}")


def deviation(error, **fields):
    """By default, a line in the forward pass rounds a matmul's operand to bf16."""
    usual = {"step": 1, "phase": "forward", "sink": "operand", "subject": "aten.mm", "dtype": "bfloat16"}
    return Deviation(error=error, **usual | {"explained": 0.0, "rounded": place()} | fields)


def lost_change(lost, **fields):
    """By default, rounding loses the share `lost` of the optimizer's only update to a bf16 weight."""
    usual = {"step": 1, "tensor": "head.bias", "role": "weights", "dtype": "bfloat16", "share": 1.0}
    return LostChange(lost=lost, **usual | {"place": place(30, "aten.add_", "optimizer", None)} | fields)


def rounding_cost(gap, module="head", floor=None):
    floor = gap if floor is None else floor
    return RoundingCost(
        place=place(12, "aten.addmm", module=module), dtype="bfloat16", gap=gap, floor=floor, has_matmul=True
    )


def loss_in_fp32(step, gap, floor=None, in_fp32=1.0, scale=1.0, **fields):
    """By default, the whole gap is systematic (its `floor`), and comes from `head`."""
    floor = (gap if floor is None else floor) * scale
    usual = {"optimizer": 0, "floor": floor, "costs": [rounding_cost(gap * scale, floor=floor)]}
    return LossInFp32(step=step, loss=(in_fp32 + gap) * scale, in_fp32=in_fp32 * scale, **usual | fields)


def with_gap(gap, floor=None, noise=0.0, run=None, reference=None, max_loss_gap=0.02, reruns=(), **fields):
    """Return evidence of a bf16 run whose last eight steps have a loss gap of `gap`, plus or minus `noise`."""
    floor = gap if floor is None else floor
    samples = [loss_in_fp32(step, gap + noise * (-1) ** step, floor, **fields) for step in range(13, 21)]
    shadowed = rerun(Purpose.PROBES, healthy("bf16").with_probes(*samples))
    return evidence(run or healthy("bf16"), reference=reference, reruns=[shadowed, *reruns], max_loss_gap=max_loss_gap)
