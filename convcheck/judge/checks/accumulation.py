"""Every backward pass of a step reaches its update, if it does so in the reference."""

from __future__ import annotations

from convcheck.core.findings import Verdicts, found
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.parting import Phase, parting


def check(evidence: Evidence) -> Verdicts:
    # A program may copy the gradients before it clears them, so this counts only where they are then wrong.
    first = parting(evidence)
    if first is None or first.phase is not Phase.BACKWARD:
        return
    for record, expected in evidence.paired:
        if record.step == first.step and record.cleared_backwards and expected.cleared_backwards == 0:
            seen = (
                f"zero_grad is called after {record.cleared_backwards} of this step's {record.backwards} backward "
                "passes, and the gradients then differ from the reference's."
            )
            remedy = "Clear gradients once for each update, not before each micro-batch."
            yield found("gradient-scale", record.step, None, seen, remedy).at_call(
                "That call is", record.calls.get("zero_grad")
            )
            return
