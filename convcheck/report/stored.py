"""Reads back the traces that a run left in its output folder. The plots can thus be redrawn later."""

from __future__ import annotations

from pathlib import Path

from convcheck.baseline import store
from convcheck.baseline.build import with_twins
from convcheck.baseline.model import Baseline
from convcheck.core.errors import ConvcheckError
from convcheck.core.formats import band_format
from convcheck.core.results import CaseResult, SuiteResult
from convcheck.judge.alignment import aligned
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.logs import plot_data
from convcheck.report import text
from convcheck.trace.reader import read_run


class Stored:
    """The output folder of a run. If a file is missing or damaged, only that case's plots are left out."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._baselines: dict[str, Baseline] = {}
        self.problems: list[str] = []
        """Messages about the files that could not be read."""

    def log_curves(self, suite: SuiteResult, case: CaseResult) -> list[plot_data.PlotData]:
        """Return the curves that `convcheck compare` stored for a log. Empty for any other case."""
        if not suite.of_logs or not case.folder:
            return []
        try:
            return plot_data.load(self._out / case.folder)
        except (OSError, ValueError):
            self.problems.append(f"The curves in {self._out / case.folder} are missing or damaged.")
            return []

    def evidence(self, suite: SuiteResult, case: CaseResult) -> Evidence | None:
        """Rebuild the evidence that the case was judged on. None if it took no step, or if its files are gone."""
        if not case.folder or not (suite.baseline_copy or text.lacks_reference(case)):
            return None
        try:
            baseline = self._read_baseline(suite.baseline_copy) if suite.baseline_copy else None
            ranks = read_run(self._out / case.folder)
            replayed = read_run(self._out / case.replay_folder) if case.replay_folder else []
            probes = [trace for folder in case.probe_folders for trace in read_run(self._out / folder)]
            twins = [read_run(self._out / folder) for folder in case.twin_folders]
            repeats = [read_run(self._out / folder) for folder in case.noise_folders]
        except ConvcheckError as error:
            self.problems.append(str(error))
            return None
        except OSError as error:
            self.problems.append(f"{error.filename or self._out} cannot be read: {error.strerror}.")
            return None
        if not ranks or not ranks[0].steps:
            return None
        if case.replay_folder and not replayed:  # without the replay, the plots would show false alarms
            self.problems.append(f"The traces in {self._out / case.replay_folder} are missing.")
            return None
        if [] in twins + repeats:
            folder = (case.twin_folders + case.noise_folders)[(twins + repeats).index([])]
            self.problems.append(f"The traces in {self._out / folder} are missing.")
            return None
        reruns = [Rerun(Purpose.PROBES, probes)]
        if baseline is None:
            return Evidence(ranks, None, case.precision, reruns=tuple(reruns))
        if twins:
            baseline = with_twins(baseline, band_format(case.precision, baseline.precision), twins[0], twins[1:])
        elif text.lacks_bands(case):  # the baseline's twins may not apply to an fp8 case
            baseline = baseline.without_bands()
        if replayed:
            reruns.append(Rerun(Purpose.REPLAY, aligned(replayed, baseline)))
        reruns += [Rerun(Purpose.NOISE, aligned(x, baseline)) for x in repeats]
        return Evidence(
            aligned(ranks, baseline),
            baseline,
            case.precision,
            frozenset(case.intended),
            banded_steps=case.banded_steps,
            reruns=tuple(reruns),
            confirmed=case.confirmed,
        )

    def _read_baseline(self, copy: str) -> Baseline:
        if copy not in self._baselines:
            self._baselines = {copy: store.read(self._out / copy)}
        return self._baselines[copy]
