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
from convcheck.trace.events import PER_TENSOR, FlawEvent, HeldOut, Modules, ProbeEvent, Step
from convcheck.trace.held_out import held_out
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.shadow_events import Deviation, LostChange, PersistentDtypes
from convcheck.trace.signals import signals_of

_NOTABLE_SLOPE = 1e-3
"""The baseline keeps the modules whose backward differs from finite differences by more than this relative error."""


def build(suite: Suite, reference: list[Trace], twins: dict[str, list[list[Trace]]]) -> Baseline:
    """Build a baseline. `twins` maps each format to its twins, and each twin is a list of ranks."""
    signals = signals_of(reference, suite.steps)
    merged_reference = merged(reference)
    merged_twins = {kind: list(map(merged, runs)) for kind, runs in twins.items()}
    all_twins = [twin for runs in merged_twins.values() for twin in runs]
    marked = calibrated(merged_reference, merged_reference, all_twins)
    provenance = {
        "recorded": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "commit": commit_of(suite.folder),
        "convcheck": convcheck.__version__,
    }
    return Baseline(
        suite=suite.name,
        definition=suite.definition(),
        provenance=provenance | merged_reference.environment | merged_reference.kernels,
        reference=_reduce_for_storage(marked, list(held_out(reference).values())),
        signals=signals,
        spreads={
            number_format: bands.spreads(signals, [signals_of(ranks, suite.steps) for ranks in runs])
            for number_format, runs in twins.items()
        },
        twins=min(map(len, twins.values()), default=0),
        early=early.sample_early_signals(merged_reference, merged_twins),
    )


def with_twins(baseline: Baseline, kind: str, reference: list[Trace], twins: list[list[Trace]]) -> Baseline:
    """Return the baseline with one format's spreads taken from new twins.

    The spreads are measured around a fresh reference, but the bands stay centred on the stored one. Otherwise they
    would follow a regression that affects every run.
    """
    steps = baseline.steps
    spreads = bands.spreads(signals_of(reference, steps), [signals_of(ranks, steps) for ranks in twins])
    merged_reference, merged_twins = merged(reference), list(map(merged, twins))
    sampled = early.sample_early_signals(merged_reference, {kind: merged_twins})
    return replace(
        baseline,
        reference=calibrated(baseline.reference, merged_reference, merged_twins),
        spreads=baseline.spreads | {kind: baseline.spreads.get(kind, {}) | spreads},
        early={
            name: replace(x, spreads=x.spreads | sampled[name].spreads) if name in sampled else x
            for name, x in baseline.early.items()
        },
    )


def _reduce_for_storage(reference: Trace, held_out_losses: list[HeldOut]) -> Trace:
    """Keep only what checks read from the reference. Source lines would merely clutter the file's diffs."""
    records = [
        replace(without_tensors(record), calls={}, clips=[replace(clip, call=None) for clip in record.clips])
        for record in reference.records
    ]
    models = [replace(model, built=None, module_classes={}) for model in reference.models]
    inexact_backwards = [
        replace(probe, modules=[module for module in probe.modules if module.slope > _NOTABLE_SLOPE])
        for probe in reference.probed(Modules)
    ]
    shareable = [x for x in reference.probes if isinstance(x, FlawEvent | PersistentDtypes | Deviation | LostChange)]
    probes: list[ProbeEvent] = [*inexact_backwards, *shareable, *held_out_losses]
    return replace(reference, records=records, models=models, probes=probes, metrics={})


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
