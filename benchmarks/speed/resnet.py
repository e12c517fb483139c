"""The observer's cost on ResNet-50, and how well rn50_short uses the CPU cores."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.speed.measure import ROUNDS, Ratio, convcheck, cost_of, median
from convcheck.judge.jobs import Jobs
from convcheck.judge.probe_rerun import shadow_variation
from convcheck.runner.hardware import detect
from convcheck.runner.job import Job
from convcheck.runner.machine import Placement, open_machine
from convcheck.suite.load import load
from convcheck.suite.selection import load_suites
from convcheck.trace.reader import read_run
from convcheck.trace.watch import RUN_VARIABLE, SCRATCH_VARIABLE

_COMPARED = ("fp32", "fp16_O1_static128", "fp16_O2", "bf16")


def _train(job: Job, mode: str) -> dict[str, Any]:
    """Run the trainer, and return rank 0's measurements with the total CPU time of all ranks."""
    with tempfile.TemporaryDirectory() as folder:
        job.watch.save(Path(folder))
        env = os.environ | {
            RUN_VARIABLE: folder,
            SCRATCH_VARIABLE: folder,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, str(Path(__file__).with_name("timed_trainer.py")), mode, job.stages[0][-1]]
        ranks = [
            subprocess.Popen(command, env=env | {"RANK": str(x)}, stdout=subprocess.PIPE) for x in range(job.ranks)
        ]
        figures = [json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks]
        traces = read_run(Path(folder))
    return {**figures[0], "total": sum(each["total"] for each in figures), "traces": traces}


def _step(figures: dict[str, Any]) -> float:
    return float(statistics.median(figures["steps"][1:-1]))  # the first and the last have probes


def ratios(folder: Path) -> Iterator[Ratio]:
    (suite,), cores = load_suites(["rn50_short"]), detect("cpu").cores
    with open_machine(Placement("cpu", threads=1)) as machine:
        jobs = {case.name: Jobs(suite, machine, folder).of(case) for case in suite.cases}
    # Each pair runs at the same time, and so under the same load.
    rounds = [[(name, "bare"), (name, "observed")] for name in _COMPARED]
    rounds += [[(name, "bare") for name in jobs if name not in _COMPARED]]
    got: dict[tuple[str, str], dict[str, Any]] = {}
    with ThreadPoolExecutor(2) as pool:
        for work in rounds:
            got |= zip(work, pool.map(lambda pair: _train(jobs[pair[0]], pair[1]), work), strict=True)

    def worst(name: str, target: float, figure: Any, unit: str = "s") -> Ratio:
        each = (
            Ratio(f"{name} ({x})", figure(got[x, "observed"]), figure(got[x, "bare"]), target, unit) for x in _COMPARED
        )
        return max(each, key=lambda ratio: ratio.value)

    yield worst("Observed ÷ bare peak memory", 1.6, lambda figures: figures["memory"] / 1024, "MiB")
    slowest = max(_COMPARED[1:], key=lambda name: _step(got[name, "bare"]))
    yield Ratio(
        f"Half-precision step ÷ fp32 step ({slowest})", _step(got[slowest, "bare"]), _step(got["fp32", "bare"]), 1.3
    )

    # The bare XLA run has filled the compilation cache. It is timed again, so that both sides find it full.
    got["fp16_xla", "bare"] = _train(jobs["fp16_xla"], "bare")
    wall = convcheck("run", "rn50_short", "--device", "cpu", "--threads", 1, cwd=folder).seconds
    replays = len(list(folder.glob("convcheck-out/runs/*/+reruns/replay-*")))
    bare = sum(got[name, "bare"]["total"] for name in jobs) + replays * got["fp32", "bare"]["total"]
    yield Ratio("rn50_short ÷ (bare cases and replays ÷ cores)", wall, bare / cores, 1.4)


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Pin to one core. A virtual core's speed drifts by 10% within seconds, and runs that share it drift equally."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def watching(folder: Path) -> Iterator[Ratio]:
    (suite,) = load_suites(["rn50_short"])
    case, steps, wholes = suite.case("fp16_O1_static128"), [], []
    with open_machine(Placement("cpu", threads=1)) as machine, _on_one_core():
        jobs = Jobs(suite, machine, folder)
        for _ in range(ROUNDS):
            with ThreadPoolExecutor(2) as pool:
                bare, watched = pool.map(lambda mode: _train(jobs.of(case), mode), ("bare", "observed"))
            shadow = _train(jobs.of(case, shadow_variation(watched["traces"][0], True, case.precision)), "observed")
            steps.append(Ratio("An ordinary watched step ÷ a bare one, ResNet-50", _step(watched), _step(bare), 1.05))
            name = "A watched case with all probes and the shadow step ÷ a bare one, ResNet-50"
            wholes.append(Ratio(name, watched["total"] + shadow["total"], bare["total"], 1.5))
    yield from (median(steps), median(wholes))


def refresh(folder: Path) -> Iterator[Ratio]:
    (shipped,) = load_suites(["rn50_short"])
    keys = {"steps": shipped.steps, "recipe": shipped.definition()["recipe"]}
    (folder / "one.yaml").write_text(json.dumps(keys | {"cases": [{"name": "bf16", "precision": "bf16"}]}))
    suite = load(folder / "one.yaml")
    with open_machine(Placement("cpu", threads=1)) as machine:
        training = Jobs(suite, machine, folder).of(suite.reference).stages[0][-1]
    rounds = []
    for _ in range(ROUNDS):
        plain = cost_of([sys.executable, "-m", "convcheck.train", training], folder)
        ours = convcheck("baseline", "refresh", "one.yaml", "--yes", "--device", "cpu", cwd=folder)
        rounds.append(Ratio("A refresh of one format ÷ a plain run, in CPU time, ResNet-50", ours.cpu, plain.cpu, 12))
    yield median(rounds)
