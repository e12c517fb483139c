"""Reports what a verdict covers: the checks that ran, the parts that were not checked, and inconclusive passes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from convcheck.baseline.learning import is_resumed
from convcheck.core.findings import Finding, NotChecked, found, percent, some
from convcheck.core.formats import FORMATS
from convcheck.judge.evidence import Evidence
from convcheck.judge.intent import steps_with_unknown_targets
from convcheck.runner.requirements import find_launched_count
from convcheck.suite.schema import Case
from convcheck.trace.events import COMPILE_OFF, Headroom, Modules, Unprobed
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Fp8, Shadowed
from convcheck.trace.signals import GRADIENT, LOSS, METRIC, UPDATE

_SHELL = re.compile(r"(?:ba|da|z)?sh|.*\.sh")
_SHORT_STAGE = 10
"""A first stage of fewer steps is too short to judge. `convcheck check` never chooses fewer by itself."""
_MIN_WEIGHT_CHANGE = FORMATS["fp16"].roundoff
"""Weights that change by a smaller share are still the same numbers in half precision."""


def checks_that_ran(evidence: Evidence, not_checked: list[NotChecked]) -> list[str]:
    """Name the checks for the reports. A check that had no data to examine is left out."""
    trace, banded = evidence.trace, {name.family for name in evidence.comparison.bands}
    left_out = evidence.intended | {x.check for x in not_checked}
    if evidence.baseline is None:
        left_out |= {"starting-weights", "data", "schedule", "clipping"}
    ran = {
        "inf and NaN values": True,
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


def list_unchecked_parts(case: Case, evidence: Evidence, quick: bool) -> Iterator[NotChecked]:
    """List the gaps that no check can report, because checks do not see how a case was configured or run."""
    if evidence.baseline and not evidence.has_twins:
        why = "a failure had already decided the verdict"
        yield NotChecked("bands", f"the curves were not compared with the reference's, because {why}")
    if evidence.trace.notes.get(COMPILE_OFF):
        yield NotChecked("compiled code", "torch.compile was switched off, so that one launch could carry every probe")
    if quick and (not evidence.probed(Shadowed) or any(x.rerun for x in evidence.probed(Unprobed))):
        yield NotChecked("probes", "some need a launch of their own, which a quick check does not make", due=True)
    if rerun := next((x for x in evidence.reruns if x.due and x.problem), None):
        # The case's own run did finish, so this is not a fault of the program.
        reason = f"they need a separate run, and that run did not finish. {str(rerun.problem).splitlines()[0]}"
        yield NotChecked("probes", f"{reason} See {rerun.folder}", due=True)
    # A launcher that starts one rank for each GPU starts a single rank on a machine with one GPU, which tests no DDP.
    if evidence.trace.world == 1 and find_launched_count(case) not in (None, "1"):
        yield NotChecked("rank-divergence", "the launcher started only one rank")
    if "data" in case.intended and len(steps_with_unknown_targets(evidence)) == len(evidence.trace.steps):
        reason = "they could not be compared, so a loss that differs is assumed to come from the intended data"
        yield NotChecked("targets", reason)
    if evidence.trace.stop == "done" and case.command and _SHELL.fullmatch(Path(case.command[0]).name):
        yield NotChecked("the rest of the shell script", "the script was stopped together with the program")
    for name in evidence.trace.unjudged:
        yield NotChecked(name, "it would only have been trained after the last judged step")


def warn_if_inconclusive(evidence: Evidence, later_steps: int = 0) -> list[Finding]:
    """Warn if a pass says little about the real training.

    `later_steps` is the number of steps that other optimizers were seen to take after the first one had finished.
    """
    warnings = [*_check_first_stage_only(evidence.trace, later_steps), *_check_nothing_learned(evidence)]
    return [found("inconclusive", None, None, seen, remedy, severity="warning") for seen, remedy in warnings]


def _check_first_stage_only(trace: Trace, later_steps: int) -> Iterator[tuple[str, str]]:
    judged = len(trace.steps)
    if later_steps > judged:
        rest = f"The program then takes at least {later_steps:,} steps with another optimizer, which were never judged."
    elif trace.unjudged and judged < _SHORT_STAGE:
        rest = f"What the program trains after that was never judged: {some(trace.unjudged, 2)}."
    else:
        return
    remedy = "Check a command that skips the first stage, so that the real training comes first."
    yield f"Only a first stage of {judged} step{'s' * (judged != 1)} was judged. {rest}", remedy


def _check_nothing_learned(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Require tiny updates as well as a flat loss, which converged weights also give. A resumed run may have both."""
    trace = evidence.trace
    falls = [fall for _, fall in evidence.loss_falls]
    if not evidence.must_learn or not falls or any(fall.is_clear for fall in falls):
        return
    flat = f"In these {len(trace.steps)} steps the loss does not clearly fall (it goes {falls[0]})"
    gradients = [norm for record in trace.records if not record.skipped for norm in record.gradients.values()]
    if gradients and not any(gradients):
        yield f"{flat}, and every gradient is zero.", "Check that the loss depends on the weights."
    elif not is_resumed(trace) and (change := _median_weight_change(trace)) < _MIN_WEIGHT_CHANGE:
        seen = f"{flat}, and a typical weight tensor changes by at most {percent(change)}."
        yield seen, "Run more steps, shorten the warm-up or raise the learning rate, so that the run shows learning."


def _median_weight_change(trace: Trace) -> float:
    """Sum each tensor's update norms as a share of its starting norm, and take the median over those that change."""
    sizes = {name: math.sqrt(tensor.start[0]) for name, (_, tensor) in trace.tensors.items() if tensor.start}
    changes: dict[str, float] = defaultdict(float)
    for record in trace.records:
        for name, update in record.updates.items():
            if update and (size := sizes.get(name)):
                changes[name] += update / size
    return median(changes.values()) if changes else math.inf
