"""Finds inf and NaN in a log, including those that Hugging Face's Trainer hides."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from convcheck.core.findings import Finding
from convcheck.logs.model import Curve, Log
from convcheck.logs.smoothing import estimate_noise, find_final_streak

MIN_VALUES = 3
RUN_CHECK = "To find the cause, run `convcheck check` on the training command, from a checkpoint before that point."
MAX_SKIPPED_STEPS = 32
"""Each skipped step halves the loss scale, and no usable scale is left after this many."""
_OFTEN = 0.1
"""The share of a log's gradient norms that must have been inf or NaN for that to count as usual."""
_CLEAR_FALL = 0.005
"""The share by which the loss must fall to show that the weights still change."""


def check_finite(log: Log) -> list[Finding]:
    losses = [*log.losses, *log.terms]
    findings = [finding for curve in losses for finding in _check_loss_is_finite(curve)]
    if log.gradient:
        hidden = list(_check_hidden_nan(log.loss, log.gradient)) if log.loss else []
        findings += hidden
        if not hidden and not _is_loss_scaling(log):
            findings += _check_gradient_is_finite(log.gradient)
    return findings + [finding for curve in losses for finding in _check_nan_before_restart(curve)]


def explain_unclear_end(log: Log) -> str | None:
    """Describe a sparse log whose last gradient norm is not finite. The run either died or skipped that one step."""
    gradient = log.gradient
    if not gradient or np.isfinite(gradient.values[-1]) or _is_loss_scaling(log):
        return None
    last_finite = gradient.steps[np.isfinite(gradient.values)].max(initial=0)
    if gradient.unit == "step" and gradient.steps[-1] - last_finite < MAX_SKIPPED_STEPS:
        return None
    return (
        f"{gradient.name} is {gradient.values[-1]} in the last entry, at {gradient.describe_step(gradient.steps[-1])}. "
        "The log is too sparse to show whether the run died, or a loss scaler only skipped that step."
    )


def _is_loss_scaling(log: Log) -> bool:
    """Test whether the log shows that its final inf or NaN gradient norms are harmless.

    BEiT, Swin and MMDetection log the mean norm of many steps, and each step that a loss scaler skips spoils a mean.
    There are two signs of that. The norm has often recovered from such a streak before. Or the streak covers the
    second half of the log, and the loss still falls there.
    """
    if not log.gradient or not log.loss or np.isfinite(log.gradient.values[-1]):
        return False
    is_finite = np.isfinite(log.gradient.values)
    first = find_final_streak(~is_finite)
    gaps = np.diff(np.flatnonzero(is_finite)) - 1
    is_frequent = np.count_nonzero(gaps) >= MIN_VALUES and gaps.sum() >= _OFTEN * first
    if is_frequent and len(is_finite) - first <= 2 * gaps.max():
        return True
    if first > len(is_finite) / 2 or len(log.loss) < 4 * MIN_VALUES:
        return False
    *_, earlier, later = np.array_split(log.loss.values, 4)
    fall = np.median(earlier) - np.median(later)
    return bool(fall > max(3 * estimate_noise(later), _CLEAR_FALL * abs(later[-1])))


def _check_loss_is_finite(curve: Curve) -> Iterator[Finding]:
    not_finite = ~np.isfinite(curve.values)
    if len(curve) > MIN_VALUES and not_finite[0] and not not_finite[1:].any():
        seen = f"{curve.name} is {curve.values[0]} in its first entry only. That may be a mean over zero batches."
        yield curve.warning("non-finite", curve.steps[0], seen)
    elif not_finite.any():
        first = int(np.argmax(not_finite))
        seen = f"{curve.name} is {curve.values[first]} at {curve.describe_step(curve.steps[first])}"
        if first:
            seen += f", after {curve.values[first - 1]:.4g} at {curve.describe_step(curve.steps[first - 1])}"
        later = not_finite[first + 1 :]
        if len(later) and later.all():
            seen += ". It never recovers"
        elif len(later):
            seen += f". Of the {len(later):,} later values, {later.sum():,} are inf or NaN"
        yield curve.failure("non-finite", curve.steps[first], f"{seen}.", RUN_CHECK)


def _check_nan_before_restart(curve: Curve) -> Iterator[Finding]:
    if (step := curve.nan_before_restart) is not None:
        seen = f"{curve.name} was inf or NaN at {curve.describe_step(step)}, before the run was restarted."
        yield curve.warning("non-finite", step, seen)


def _check_hidden_nan(loss: Curve, gradient: Curve) -> Iterator[Finding]:
    """The Trainer leaves inf and NaN out of its mean loss, so it logs 0 for an interval that had nothing else."""
    zeros = loss.steps[loss.values == 0]
    hidden = np.isin(zeros, gradient.steps[~np.isfinite(gradient.values)])
    # A loss that is also 0 beside a real gradient is 0 by construction or by rounding, as a policy loss can be.
    is_real = np.isin(zeros, gradient.steps[np.isfinite(gradient.values) & (gradient.values > 0)])
    if hidden.any() and not is_real.any():
        step, count = zeros[hidden][0], np.count_nonzero(hidden)
        seen = (
            f"{loss.name} is 0 and {gradient.name} is inf or NaN at {loss.describe_step(step)}, and in {count:,} of "
            f"{len(loss):,} entries in all. That is how Hugging Face's Trainer logs a NaN loss."
        )
        yield loss.failure("non-finite", step, seen, RUN_CHECK)


def _check_gradient_is_finite(curve: Curve) -> Iterator[Finding]:
    """Fail a gradient norm that stays inf or NaN for longer than a loss scaler would skip steps."""
    first = find_final_streak(~np.isfinite(curve.values))
    if len(curve) - first < 2:
        return
    seen = f"{curve.name} is inf or NaN from {curve.describe_step(curve.steps[first])} to the end."
    in_steps = curve.unit == "step"
    if curve.steps[-1] - curve.steps[first] >= MAX_SKIPPED_STEPS if in_steps else len(curve) - first >= MIN_VALUES:
        yield curve.failure("non-finite", curve.steps[first], seen, RUN_CHECK)
    else:
        yield curve.warning("non-finite", curve.steps[first], f"{seen} The log ends too soon to show a recovery.")
