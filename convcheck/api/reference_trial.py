"""Tells from one run of a reference whether `check` and `init` can use it, and whether a refresh would accept it."""

from __future__ import annotations

from convcheck.baseline import learning
from convcheck.core.errors import ConvcheckError
from convcheck.judge import coverage, record
from convcheck.judge.checks import precision
from convcheck.judge.checks.kernels import describe_different_dropout_kernels
from convcheck.judge.checks.nonfinite import excessive_skips, failing_step
from convcheck.judge.evidence import Evidence
from convcheck.runner.job import Run
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.merge import merged


def explain_failed_forcing(forced: Run, own: Run) -> str | None:
    """Explain why the program, forced into fp32, is no reference for its own run. The first line stands alone."""
    if error := find_run_error(forced):
        return f"Forcing the program into fp32 made it fail. {error}"
    if (step := failing_step(forced.ranks)) and own.ranks and not _breaks_down(own):
        return f"Forcing the program into fp32 made it diverge at step {step}, although its own run does not."
    trace = merged(forced.ranks)
    if not precision.is_really_fp32(forced.ranks):
        return f"Forcing the program into fp32 did not work: it still ran as {precision.describe_observed_work(trace)}."
    if own.ranks and (kernels := describe_different_dropout_kernels(merged(own.ranks), trace)):
        return f"Forcing the program into fp32 changed its dropout masks. {kernels}"
    return None


def _breaks_down(run: Run) -> bool:
    return bool(failing_step(run.ranks) or excessive_skips(merged(run.ranks)))


def has_level_loss(reference: Run) -> bool:
    """Whether the weights train while the loss does not fall, as in a GAN or with converged weights.

    The suite then needs `must_learn: false`. It does not if the optimizer's state shows that the run was resumed.
    """
    if find_run_error(reference) or not learning.find_missing_fall(reference.ranks):
        return False
    return not coverage.warn_if_inconclusive(Evidence(reference.ranks, None, "fp32"))


def find_refusal(reference: Run) -> str | None:
    """Return why a refresh would refuse this reference, in the suite that `init` writes for it."""
    try:
        record.require_usable(reference, must_learn=not has_level_loss(reference))
    except ConvcheckError as error:
        return str(error)
    return None
