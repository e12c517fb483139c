"""Precision is not blamed for settings that fail in fp32 too."""

from __future__ import annotations

from convcheck.core.findings import Verdicts, found
from convcheck.judge.checks.clipping import find_clipping_difference
from convcheck.judge.checks.optimizer import find_setting_differences
from convcheck.judge.evidence import Evidence, Purpose
from convcheck.judge.facts.divergence import BLOW_UP, blow_up_step, failing_step
from convcheck.judge.facts.shadow import GROSS_LOSS, deviations, is_explained


def check(evidence: Evidence) -> Verdicts:
    in_fp32 = evidence.rerun(Purpose.FP32)
    if in_fp32 is None or (step := failing_step(in_fp32.ranks)) is None:
        return
    setting = next((x for x in find_setting_differences(evidence) if not x.only_ahead), None)
    changed = setting or find_clipping_difference(evidence)
    # Otherwise the fault is one operator's, and `non-finite` names it.
    if changed or (blow_up_step(in_fp32.ranks) and not _still_rounds(evidence, step)):
        seen = f"Training diverges in fp32 too, at step {step}, so precision is not to blame."
        remedy = "Check the learning rate, warm-up and clipping that this case launches with."
        yield found("recipe-unstable", step, None, f"{seen} {changed}" if changed else seen, remedy)


def _still_rounds(evidence: Evidence, step: int) -> bool:
    """Forced fp32 leaves an optimizer's own casts, and tensors that are made in half precision. They may be why."""
    return any(x.step <= step and x.error > GROSS_LOSS and not is_explained(x) for x in deviations(evidence))


def blow_up(evidence: Evidence) -> Verdicts:
    """Finds a loss that explodes, in a run that has no bands to leave."""
    if (step := blow_up_step(evidence.ranks)) and not blow_up_step([evidence.reference]):
        seen = f"The loss climbs to over {BLOW_UP:g} times its first value, and does not come back."
        yield found("curve", step, None, seen, "Lower the learning rate, warm up for longer, or clip.")
