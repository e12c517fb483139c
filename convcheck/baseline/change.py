"""Summarises a baseline for `baseline show`, and compares a new baseline with the one that it would replace."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convcheck.baseline import learning
from convcheck.baseline.bands import ALARM, bands_of
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.early import early_bands, early_signals, stored_samples
from convcheck.baseline.model import Baseline
from convcheck.baseline.store import differences
from convcheck.trace.signals import DIRECTIONS, LOSS, METRIC, Series

_LOSS_ROWS = 20


def facts(baseline: Baseline) -> dict[str, str]:
    """Return the labelled figures that summarise a baseline."""
    rows = {"steps": str(baseline.steps), "precision": baseline.precision}
    for name, fall in learning.falls(baseline.signals).items():
        rows[f"{name.in_words.removeprefix('the ')}, first to last fifth of the steps"] = str(fall)
    for name, series in baseline.signals.items():
        if name.family == METRIC and (values := series[~np.isnan(series)]).size:
            rows[f"last {name.in_words}"] = f"{values[-1]:.4g}"
    for number_format in baseline.spreads:
        if band := bands_of(baseline, number_format).get(LOSS):
            low, high = (_final_mean(band.at(edge)) for edge in (-ALARM, ALARM))
            rows[f"{number_format} range of the final loss"] = f"{low:.4g} to {high:.4g}"
    if baseline.noise:
        rows["two identical runs differ"] = f"{baseline.noise}; the bands include that noise"
    rows["signals"] = f"{len(baseline.signals)}, from {baseline.twins} twins for {' and for '.join(baseline.spreads)}"
    return rows | baseline.provenance


def loss_table(baseline: Baseline) -> list[list[str]]:
    """Return rows with a step, the reference's loss at that step, and the loss's band for each format."""
    if LOSS not in baseline.signals:
        return []
    bands = [bands_of(baseline, number_format)[LOSS] for number_format in baseline.spreads]
    edges = [(band.at(-ALARM), band.at(ALARM)) for band in bands]
    return [
        [str(at + 1), f"{baseline.signals[LOSS][at]:.5g}", *(f"{low[at]:.4g} to {high[at]:.4g}" for low, high in edges)]
        for at in np.unique(np.linspace(0, baseline.steps - 1, _LOSS_ROWS).round().astype(int))
    ]


@dataclass(frozen=True)
class Change:
    old: Baseline | None
    new: Baseline
    unreadable: str | None = None
    """The error from reading the old file, if it exists but could not be read."""

    @property
    def rows(self) -> list[tuple[str, str, str]]:
        old, new = facts(self.old) if self.old else {}, facts(self.new)
        return [(name, old.get(name, ""), new.get(name, "")) for name in new | old]

    @property
    def remarks(self) -> list[str]:
        if self.old is None:
            return [f"{self.unreadable} The new baseline cannot be compared with it."] if self.unreadable else []
        remarks = [f"{change}." for change in differences(self.old.definition, self.new.definition)]
        if self.old.steps == self.new.steps:
            directions = early_signals(stored_samples(self.new), stored_samples(self.old), self.old.steps)
            old = self.old.for_reference()
            direction_bands = {name: x for name, x in early_bands(old, "fp32").items() if name.family in DIRECTIONS}
            if first := Comparison(self.new.signals | directions, bands_of(old, "fp32") | direction_bands).first:
                remarks.append(
                    f"The new reference differs from the old one by more than rounding explains, first at step "
                    f"{first.step}, in {first.signal.in_words}."
                )
            else:
                remarks.append("The new reference differs from the old one by no more than rounding explains.")
        return remarks + ([self.worse] if self.worse else [])

    @property
    def worse(self) -> str | None:
        """A message if the new reference's final loss is above the old band."""
        if self.old is None:
            return None
        shared = min(self.old.steps, self.new.steps)
        for name, band in bands_of(self.old.for_reference(), "fp32").items():
            if name in self.new.signals and "loss" in name.lower() and name.family in (LOSS, METRIC):
                new, limit = self.new.signals[name], band.at(ALARM)
                # The number of steps may have changed, so the loss must be higher both at the end and at equal steps.
                ends_higher = _final_mean(new) > _final_mean(limit)
                if ends_higher and not _final_mean(new[:shared]) <= _final_mean(limit[:shared]):
                    return (
                        f"The new reference learns worse: {name.in_words} ends at {_final_mean(new):.4g}, but in "
                        f"the old baseline rounding explains only up to {_final_mean(limit):.4g}."
                    )
        return None


def _final_mean(series: Series) -> float:
    values = series[~np.isnan(series)]
    return float(values[-max(len(values) // 5, 1) :].mean()) if values.size else np.nan
