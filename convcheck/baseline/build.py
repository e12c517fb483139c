"""Builds a baseline from the traces of a reference and its twins."""

from __future__ import annotations

import subprocess
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import convcheck
from convcheck.baseline import bands, early
from convcheck.baseline.calibration import calibrated
from convcheck.baseline.model import Baseline
from convcheck.suite.model import Suite
from convcheck.trace.events import PER_TENSOR, Modules, Step
from convcheck.trace.flaw_events import FlawEvent
from convcheck.trace.held_out import held_out
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Deviation, Lasting, LostChange
from convcheck.trace.signals import signals_of

_NOTABLE_SLOPE = 1e-3
"""The baseline lists the modules whose backward is this far from finite differences, and so inexact on purpose."""


def build(suite: Suite, reference: list[Trace], twins: dict[str, list[list[Trace]]]) -> Baseline:
    """`twins` maps each format to its twins, and each twin is a list of ranks."""
    signals = signals_of(reference, suite.steps)
    whole, whole_twins = merged(reference), {kind: list(map(merged, runs)) for kind, runs in twins.items()}
    lead = calibrated(whole, whole, [twin for runs in whole_twins.values() for twin in runs])
    # No check reads the reference's source lines, and stored line numbers would only clutter the file's diffs.
    records = [
        replace(without_tensors(x), calls={}, clips=[replace(y, call=None) for y in x.clips]) for x in lead.records
    ]
    lead = replace(lead, models=[replace(x, built=None, module_classes={}) for x in lead.models])
    probes = [replace(x, modules=[y for y in x.modules if y.slope > _NOTABLE_SLOPE]) for x in lead.probed(Modules)]
    kept = [x for x in lead.probes if isinstance(x, FlawEvent | Lasting | Deviation | LostChange)]
    provenance = {
        "recorded": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "commit": commit_of(suite.folder),
        "convcheck": convcheck.__version__,
    }
    return Baseline(
        suite=suite.name,
        definition=suite.definition(),
        provenance=provenance | lead.environment | lead.kernels,
        reference=replace(lead, records=records, probes=[*probes, *kept, *held_out(reference).values()], metrics={}),
        signals=signals,
        spreads={
            number_format: bands.spreads(signals, [signals_of(ranks, suite.steps) for ranks in runs])
            for number_format, runs in twins.items()
        },
        twins=min(map(len, twins.values()), default=0),
        early=early.sample_early_signals(whole, whole_twins),
    )


def with_twins(baseline: Baseline, kind: str, reference: list[Trace], twins: list[list[Trace]]) -> Baseline:
    """Return the baseline with one format's spreads taken from new twins.

    The spreads are measured around a fresh reference, but the bands stay centred on the stored one. Otherwise they
    would follow a regression that affects every run.
    """
    steps = baseline.steps
    spreads = bands.spreads(signals_of(reference, steps), [signals_of(ranks, steps) for ranks in twins])
    whole, whole_twins = merged(reference), list(map(merged, twins))
    sampled = early.sample_early_signals(whole, {kind: whole_twins})
    return replace(
        baseline,
        reference=calibrated(baseline.reference, whole, whole_twins),
        spreads=baseline.spreads | {kind: baseline.spreads.get(kind, {}) | spreads},
        early={
            name: replace(x, spreads=x.spreads | sampled[name].spreads) if name in sampled else x
            for name, x in baseline.early.items()
        },
    )


def without_tensors(record: Step) -> Step:
    """Drop the per-tensor fields of a step, which the baseline stores as signals."""
    emptied: dict[str, Any] = {part: {} for part in (*PER_TENSOR, "buffers")}
    return replace(record, **emptied)


def commit_of(folder: Path) -> str:
    """Return the git commit of a folder, with "-dirty" if it has uncommitted changes, or "unknown"."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=True).stdout

    try:
        # Baselines do not count, or refreshing one would make the next look as if it came from edited code.
        edited = git("diff", "--name-only", "HEAD", "--", ":/", ":(top,exclude,glob)**/baselines/**")
        return git("rev-parse", "--short=12", "HEAD").strip() + ("-dirty" if edited else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
