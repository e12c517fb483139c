"""Scores convcheck's verdicts and, on the same traces, the loss rules of other projects (the peers)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.detection.catalogue import Trial
from benchmarks.detection.suites import STEPS
from convcheck import CaseResult, Results
from convcheck.core.errors import RunError
from convcheck.judge.early_stop import REST_OF_RUN
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.runner.machine import Placement, open_machine
from convcheck.suite.load import load
from convcheck.suite.schema import Case
from convcheck.trace.reader import read_run
from convcheck.trace.signals import LOSS, Series, signals_of


# Each rule returns whether a run passes. A missing or non-finite loss is NaN, which fails every comparison.
def exact_match(losses: Series, reference: Series) -> bool:
    return bool(np.all(losses == reference))


def five_percent_a_step(losses: Series, reference: Series) -> bool:
    return bool(np.sum(~(np.abs(losses - reference) <= 0.05 * np.abs(reference))) <= 1)


def final_loss(losses: Series, reference: Series) -> bool:
    return bool(abs(losses[-1] - reference[-1]) <= 0.01 * abs(reference[-1]))


PEERS: dict[str, Callable[[Series, Series], bool]] = {
    "Exact match": exact_match,
    "5% a step, one miss allowed (Megatron-LM)": five_percent_a_step,
    "Final loss within 1% (DeepSpeed)": final_loss,
}


@dataclass(frozen=True)
class Score:
    trial: Trial
    result: CaseResult
    flagged_by_peer: dict[str, bool]

    @property
    def healthy(self) -> bool:
        return self.trial.kind.cause is None

    @property
    def alarm(self) -> bool:
        """Whether a healthy run is a false alarm. An error counts, because it also stops a user's CI."""
        return self.result.outcome != "passed"

    @property
    def caught(self) -> bool:
        kind, result = self.trial.kind, self.result
        warned = kind.warns and any(warning.cause == kind.cause for warning in result.warnings)
        return result.outcome == "failed" or (result.outcome == "passed" and warned)

    @property
    def right_cause(self) -> bool:
        leading = self.result.failures or self.result.warnings
        return self.caught and leading[0].cause == self.trial.kind.cause


def run_to_the_end(results: Results, placement: Placement, out: Path) -> dict[str, Path]:
    """Rerun to the last step each case that convcheck stopped early, because the peers' rules need every loss."""
    stopped: dict[str, tuple[Jobs, Case]] = {}
    with open_machine(placement) as machine:
        for suite in results.suites:
            jobs = Jobs(load(Path(suite.file)), machine, out / "whole" / suite.name)
            for result in suite.cases:
                if any(x.check == REST_OF_RUN for x in result.not_checked):
                    stopped[f"{suite.name}::{result.name}"] = jobs, jobs.suite.case(result.name)
        runs = machine.map(lambda pair: pair[0].rerun("whole", pair[1], UNPROBED), list(stopped.values()))
    return {name: run.folder for name, run in zip(stopped, runs, strict=True)}


def score(trials: list[Trial], results: Results, out: Path, whole: dict[str, Path]) -> list[Score]:
    by_name = {trial.name: trial for trial in trials}
    scores = []
    for suite in results.suites:
        runs = out / "runs" / suite.name
        if not (judged := [case for case in suite.cases if case.outcome != "skipped"]):
            continue
        reference = _reference_losses(runs)
        for result in judged:
            # A case that ended in an error may have no `folder`, but the peers' rules still need its losses.
            name, own = f"{suite.name}::{result.name}", out / result.folder if result.folder else runs / result.name
            losses = _losses(whole.get(name, own))
            objections = {peer: not passes(losses, reference) for peer, passes in PEERS.items()}
            scores.append(Score(by_name[name], result, objections))
    return scores


def _reference_losses(runs: Path) -> Series:
    """Raise RunError if the reference has no losses, since every peer's rule would then flag every case."""
    for folder in runs.glob("+reruns/reference-*"):
        if np.isfinite(losses := _losses(folder)).any():
            return losses
    raise RunError(f"{runs} holds no run of the reference, so the peers' rules cannot be scored.")


def _losses(folder: Path) -> Series:
    ranks = read_run(folder)
    signals = signals_of(ranks, STEPS) if ranks else {}
    return signals.get(LOSS, np.full(STEPS, np.nan))
