"""A new baseline against the one that it would replace."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convcheck.baseline import learning
from convcheck.baseline.bands import ALARM, bands_of
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.early import early_bands, early_signals, stored_samples
from convcheck.baseline.model import Baseline
from convcheck.baseline.store import differences
from convcheck.trace.signals import LOSS, METRIC, TURNS, Series


def facts(baseline: Baseline) -> dict[str, str]:
    found = {"steps": str(baseline.steps)}
    for name, fall in learning.falls(baseline.signals).items():
        found[f"{name.in_words.removeprefix('the ')}, first fifth to last"] = str(fall)
    for name, series in baseline.signals.items():
        if name.family == METRIC and (values := series[~np.isnan(series)]).size:
            found[f"last {name.in_words}"] = f"{values[-1]:.4g}"
    for number_format in baseline.spreads:
        if band := bands_of(baseline, number_format).get(LOSS):
            low, high = (_ending(band.at(edge)) for edge in (-ALARM, ALARM))
            found[f"{number_format} band of the last fifth"] = f"{low:.4g} to {high:.4g}"
    found["signals"] = f"{len(baseline.signals)}, from {baseline.twins} twins for {' and for '.join(baseline.spreads)}"
    return found | baseline.provenance


def loss_table(baseline: Baseline, most: int = 20) -> list[list[str]]:
    """Rows of a step, the reference's loss there, and its band for each format."""
    if LOSS not in baseline.signals:
        return []
    bands = [bands_of(baseline, number_format)[LOSS] for number_format in baseline.spreads]
    edges = [(band.at(-ALARM), band.at(ALARM)) for band in bands]
    return [
        [str(at + 1), f"{baseline.signals[LOSS][at]:.5g}", *(f"{low[at]:.4g} to {high[at]:.4g}" for low, high in edges)]
        for at in np.unique(np.linspace(0, baseline.steps - 1, most).round().astype(int))
    ]


@dataclass(frozen=True)
class Change:
    old: Baseline | None
    new: Baseline
    unreadable: str | None = None
    """What is wrong with the old file, where there is one that cannot be compared."""

    @property
    def rows(self) -> list[tuple[str, str, str]]:
        old, new = facts(self.old) if self.old else {}, facts(self.new)
        return [(name, old.get(name, ""), new.get(name, "")) for name in new | old]

    @property
    def remarks(self) -> list[str]:
        if self.old is None:
            return [f"{self.unreadable} So nothing shows whether the new one learns worse."] if self.unreadable else []
        remarks = [f"{change}." for change in differences(self.old.definition, self.new.definition)]
        if self.old.steps == self.new.steps:
            turns = early_signals(stored_samples(self.new), stored_samples(self.old), self.old.steps)
            old = self.old.for_reference()
            turn_bands = {name: x for name, x in early_bands(old, "fp32").items() if name.family in TURNS}
            if first := Comparison(self.new.signals | turns, bands_of(old, "fp32") | turn_bands).first:
                remarks.append(
                    f"The new reference leaves the old bands at step {first.step}, in {first.signal.in_words}."
                )
            else:
                remarks.append("The new reference stays within the old bands.")
        return remarks + ([self.worse] if self.worse else [])

    @property
    def worse(self) -> str | None:
        """How the new reference learns worse than the old band allows, if it does."""
        if self.old is None:
            return None
        shared = min(self.old.steps, self.new.steps)
        for name, band in bands_of(self.old.for_reference(), "fp32").items():
            if name in self.new.signals and "loss" in name.lower() and name.family in (LOSS, METRIC):
                new, limit = self.new.signals[name], band.at(ALARM)
                # Another number of steps is no loss in itself: it must be behind both at its end and step for step.
                if _ending(new) > _ending(limit) and not _ending(new[:shared]) <= _ending(limit[:shared]):
                    return (
                        f"The new reference learns worse: {name.in_words} ends at {_ending(new):.4g}, and the old "
                        f"band allows up to {_ending(limit):.4g}."
                    )
        return None


def _ending(series: Series) -> float:
    values = series[~np.isnan(series)]
    return float(values[-max(len(values) // 5, 1) :].mean()) if values.size else np.nan
