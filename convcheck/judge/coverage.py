"""The checks that a verdict rests on, in a user's words. A check that had nothing to look at is not among them."""

from __future__ import annotations

from convcheck.core.findings import NotChecked
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Headroom, Modules
from convcheck.trace.shadow_events import Fp8, Shadowed
from convcheck.trace.signals import GRADIENT, LOSS, METRIC, UPDATE


def checks_that_ran(evidence: Evidence, not_checked: list[NotChecked]) -> list[str]:
    trace, banded = evidence.trace, {name.family for name in evidence.comparison.bands}
    left_out = evidence.intended | {x.check for x in not_checked}
    ran = {
        "no inf or NaN": True,
        "matmul dtypes": any(record.compute for record in trace.records),
        "starting weights": "starting-weights" not in left_out,
        "input data": "data" not in left_out,
        "learning rates": "schedule" not in left_out,
        "gradient clipping": "clipping" not in left_out and any(record.clips for record in trace.records),
        "loss scaling": any(step.scale for step in trace.steps),
        "gradient underflow": "gradient-underflow" not in left_out and bool(evidence.probed(Headroom)),
        "fp8 scales": any(operand.cast for x in evidence.probed(Fp8) for operand in x.operands),
        "agreement between ranks": trace.world > 1,
        "modules against fp32 copies": any(x.modules for x in evidence.probed(Modules)),
        "operators against fp32": bool(evidence.probed(Shadowed)),
        "the loss curve": LOSS in banded,
        "gradient and update norms": {GRADIENT, UPDATE} <= banded,
        "held-out metrics": METRIC in banded,
    }
    return [name for name, has_run in ran.items() if has_run]
