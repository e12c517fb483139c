"""python -m benchmarks.unseen.harm: trains each program without convcheck, and compares the held-out losses.

Exits 1 unless, in every seed, the fault does harm and the fixed program trains as fp32 does.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.harness import table
from benchmarks.unseen.reports import LOOPBACK, PROGRAM, Report, load

SEEDS = (0, 1, 2)
TOLERANCE = 0.02
"""As a share of the held-out loss."""


@dataclass(frozen=True)
class Losses:
    """One seed's held-out losses."""

    fp32: float
    fixed: float
    fault: float

    @property
    def harm(self) -> float:
        return self.fault / self.fixed - 1

    @property
    def gap(self) -> float:
        return abs(self.fixed / self.fp32 - 1)

    @property
    def counts(self) -> bool:
        """Written so that a NaN is harm in the faulty run, and disqualifies the others."""
        return self.gap <= TOLERANCE and not self.harm <= TOLERANCE


def train_rank(script: Path, arguments: list[str], rank: int, ranks: int, folder: Path) -> None:
    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE=str(ranks), INIT_METHOD=(folder / "store").as_uri())
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(PROGRAM))
    warnings.simplefilter("ignore")
    with (folder / f"{rank}.log").open("w", encoding="utf-8") as log, redirect_stdout(log):
        runpy.run_path(str(script), run_name="__main__")


def train(script: Path, arguments: list[str], ranks: int) -> str:
    """Run the script in forks of this process, and return what rank 0 printed."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [fork.Process(target=train_rank, args=(script, arguments, x, ranks, folder)) for x in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit(f"{script.name} {' '.join(arguments)} crashed.")
        return (folder / "0.log").read_text(encoding="utf-8")


def measure(report: Report, seed: int) -> Losses:
    def held_out(ranks: int, *arguments: str) -> float:
        return float(train(report.script, [*arguments, f"--seed={seed}"], ranks).split()[-1])

    precision, ranks = report.precision, report.ranks
    return Losses(held_out(1, "fp32"), held_out(ranks, precision), held_out(ranks, precision, "--fault"))


def row(name: str, seeds: list[Losses]) -> tuple[str, ...]:
    means = (fmean(x.fp32 for x in seeds), fmean(x.fixed for x in seeds), fmean(x.fault for x in seeds))
    harms = ", ".join(f"{x.harm:+.0%}".replace("+nan%", "NaN") for x in seeds)
    verdict = "yes" if all(x.counts for x in seeds) else "**no**"
    return f"`{name}`", *(f"{mean:.4g}" for mean in means), harms, f"{max(x.gap for x in seeds):.1%}", verdict


def main() -> int:
    reports = {name: report for name, report in load().items() if not report.regression}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen.harm", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these reports")
    names = parser.parse_args().names or list(reports)
    if unknown := [name for name in names if name not in reports]:
        parser.error(f"No report is named {unknown[0]}. There are: {', '.join(reports)}.")
    # Every optimizer imports this, which takes longer than a whole run. The forks inherit it, and torch.
    importlib.import_module("torch._dynamo")
    measured = {name: [measure(reports[name], seed) for seed in SEEDS] for name in names}
    header = "Report", "fp32", "Fixed", "Fault", "Harm in each seed", "Fixed against fp32, at most", "Counts"
    print(table(header, [row(name, seeds) for name, seeds in measured.items()]))
    return 0 if all(x.counts for seeds in measured.values() for x in seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
