"""Makes a baseline from the traces of a reference and its twins."""

from __future__ import annotations

import subprocess
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import convcheck
from convcheck.baseline import bands
from convcheck.baseline.model import Baseline
from convcheck.suite.model import Suite
from convcheck.trace.events import Modules
from convcheck.trace.reader import Trace, data_over_ranks
from convcheck.trace.signals import Signals, signals_of

_AMONG_THE_SIGNALS: dict[str, object] = {"gradients": {}, "updates": {}, "weights": {}, "buffers": {}}


def build(suite: Suite, reference: list[Trace], twins: dict[str, list[Signals]]) -> Baseline:
    signals = signals_of(reference, suite.steps)
    lead = reference[0]
    records = [
        record.model_copy(update={**_AMONG_THE_SIGNALS, "data": data})
        for record, data in zip(lead.records, data_over_ranks(reference), strict=True)
    ]
    probes = [
        probe.model_copy(update={"modules": [x for x in probe.modules if x.slope > 1e-3]})
        for probe in lead.probed(Modules)
    ]
    provenance = {
        "recorded": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "commit": commit_of(suite.folder),
        "convcheck": convcheck.__version__,
    }
    return Baseline(
        suite=suite.name,
        definition=suite.definition(),
        provenance=provenance | lead.environment | lead.kernels,
        reference=replace(lead, records=records, probes=list(probes), metrics={}),
        signals=signals,
        spreads={number_format: bands.spreads(signals, runs) for number_format, runs in twins.items()},
        twins=min(map(len, twins.values())),
    )


def commit_of(folder: Path) -> str:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=True).stdout

    try:
        # Baselines do not count, or refreshing one would make the next look as if it came from edited code.
        edited = git("diff", "--name-only", "HEAD", "--", ":/", ":(top,exclude,glob)**/baselines/**")
        return git("rev-parse", "--short=12", "HEAD").strip() + "-dirty" * bool(edited)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
