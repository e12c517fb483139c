"""Checks the batches whose loss was inf or NaN, and which the program skipped, absorbed or exited on."""

from __future__ import annotations

from dataclasses import replace

from convcheck.core.findings import Verdicts, found
from convcheck.judge.checks.nonfinite import advise_on_origin, describe_origin
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import MOST_SKIPPED_BATCHES, SkippedLoss


def check_skipped_losses(evidence: Evidence) -> Verdicts:
    skips = [(x, trace) for trace in evidence.ranks for x in trace.probed(SkippedLoss)]
    if not skips:
        return
    skip, trace = max(skips, key=lambda x: (is_fatal(x[0]), x[0].origin is not None, x[0].count, x[0].ends_run))
    test = skip.test.caller or skip.test.source if skip.test else None
    seen, origin = _describe(skip, f" at {test}" if test else ""), skip.origin
    of_skip = replace(evidence, ranks=[replace(trace, probes=[origin] if origin else [])], reruns=())
    yield found(
        "non-finite",
        skip.step if skip.ends_run and is_fatal(skip) else skip.first_step,
        origin.module if origin else None,
        seen + describe_origin(of_skip),
        advise_on_origin(of_skip),
        source=(origin and origin.source) or test,
        severity="failure" if is_fatal(skip) else "warning",
    )


def is_fatal(skip: SkippedLoss) -> bool:
    """A program that has gone on after a skip before has not ended because of one that was its last batch."""
    is_one_more = skip.in_a_row == 1 < skip.count
    return skip.in_a_row >= MOST_SKIPPED_BATCHES or (skip.ends_run and not is_one_more)


def _describe_absorbed(skip: SkippedLoss) -> str:
    if is_fatal(skip):
        return f"The loss is inf or NaN {skip.in_a_row:,} times in a row, so training stalls."
    if skip.count == 1:
        return "The loss is inf or NaN, but that update is skipped or leaves the weights finite."
    steps = f"{skip.count:,} steps up to step {skip.step:,}"
    return f"The loss is inf or NaN in {steps}, but those updates are skipped or leave the weights finite."


def _describe(skip: SkippedLoss, at: str) -> str:
    if skip.absorbed:
        return _describe_absorbed(skip)
    finds = f"The program finds an inf or NaN{at}"
    if skip.in_a_row >= MOST_SKIPPED_BATCHES:
        return f"{finds} in {skip.in_a_row:,} batches in a row, and skips their backward passes, so training stalls."
    if is_fatal(skip):
        return f"{finds}, and ends without another backward pass."
    if skip.count == 1:
        return f"{finds}, and skips that batch's backward pass."
    return f"{finds} in {skip.count:,} batches up to step {skip.step:,}, and skips their backward passes."
