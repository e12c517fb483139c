"""Precision is not blamed for settings that fail in fp32 too."""

from __future__ import annotations

from convcheck.checks import clipping, finite, settings
from convcheck.checks.evidence import Evidence
from convcheck.checks.finding import Finding, Verdicts
from convcheck.trace.reader import Trace

_BLOW_UP = 10.0


def blow_up_step(ranks: list[Trace]) -> int | None:
    """The step at which the loss is far above where it began, if it does not come back."""
    losses = [(step.step, step.loss) for step in ranks[0].steps if step.loss is not None]
    start = abs(losses[0][1]) if losses else 0.0
    high = [step for step, loss in losses if loss > _BLOW_UP * start > 0]
    return high[0] if high and not losses[-1][1] <= 2 * start else None


def failing_step(ranks: list[Trace]) -> int | None:
    lasting = [x.step for x in finite.spoilt(ranks) if not x.skipped and x.kind != "buffer"]
    return min(filter(None, [blow_up_step(ranks), *lasting[:1]]), default=None)


def blow_up(evidence: Evidence) -> Verdicts:
    """For runs that have no bands to leave."""
    if (step := blow_up_step(evidence.ranks)) and not blow_up_step([evidence.reference]):
        message = f"The loss climbs to over {_BLOW_UP:g} times its first value, and does not come back."
        yield Finding("curve", step, None, f"{message}\nLower the learning rate, warm up for longer, or clip.")


def check(evidence: Evidence) -> Verdicts:
    if evidence.in_fp32 is None or (step := failing_step(evidence.in_fp32)) is None:
        return
    changed = [x for check in (settings.check, clipping.check) for x in check(evidence) if isinstance(x, Finding)]
    changed = [x for x in changed if x.severity == "failure"]
    # Otherwise the fault is one operator's, and `non-finite` names it.
    if changed or blow_up_step(evidence.in_fp32):
        detail = f" {changed[0].message.splitlines()[0]}" if changed else ""
        yield Finding(
            "recipe-unstable",
            step,
            None,
            f"Training diverges in fp32 too, at step {step}, so precision is not to blame.{detail}\n"
            "Check the learning rate, warm-up and clipping that this case launches with.",
        )
