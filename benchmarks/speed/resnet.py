"""What rn50_short and a refresh of its baseline cost, against the training that they need."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.measure import Ratio, Rounds, convcheck, cost_of
from convcheck.judge.jobs import Jobs
from convcheck.runner.hardware import detect
from convcheck.runner.job import Job
from convcheck.runner.launch import HUGE_PAGES
from convcheck.runner.machine import Placement, open_machine
from convcheck.suite.selection import load_suites
from convcheck.trace.run_plan import SCRATCH_VARIABLE


def suite(folder: Path) -> Rounds:
    """convcheck goes first, so an empty cache of XLA's compilations counts against it."""
    (shipped,), cores = load_suites(["rn50_short"]), detect("cpu").cores
    with open_machine(Placement("cpu", threads=1)) as machine:
        jobs = {case.name: Jobs(shipped, machine, folder).of(case) for case in shipped.cases}
    while True:
        ours = convcheck("run", "rn50_short", "--device", "cpu", "--threads", 1, cwd=folder)
        replays = len(list(folder.glob("convcheck-out/runs/*/+reruns/replay-*")))
        with ThreadPoolExecutor(cores) as pool:  # under the same load as the suite
            bare = dict(zip(jobs, pool.map(_time_bare_training, jobs.values()), strict=True))
        total = sum(bare.values()) + replays * bare["fp32"]
        yield [Ratio("rn50_short ÷ its bare training on the same cores", ours.seconds, total / cores, 1.6)]


def _time_bare_training(job: Job) -> float:
    """Return the CPU seconds of all ranks."""
    with tempfile.TemporaryDirectory() as folder:
        env = HUGE_PAGES | os.environ | {SCRATCH_VARIABLE: folder, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, str(Path(__file__).with_name("timed_trainer.py")), job.stages[0][-1]]
        ranks = [
            subprocess.Popen(command, env=env | {"RANK": str(x)}, stdout=subprocess.PIPE) for x in range(job.ranks)
        ]
        return sum(float(rank.communicate()[0].splitlines()[-1]) for rank in ranks)


def refresh(folder: Path) -> Rounds:
    (shipped,) = load_suites(["rn50_short"])
    keys = {"steps": shipped.steps, "recipe": shipped.definition()["recipe"]}
    (folder / "one.yaml").write_text(json.dumps(keys | {"cases": [{"name": "bf16", "precision": "bf16"}]}))
    with open_machine(Placement("cpu", threads=1)) as machine:
        training = Jobs(shipped, machine, folder).of(shipped.reference).stages[0][-1]
    while True:
        ours = convcheck("baseline", "refresh", "one.yaml", "--yes", "--device", "cpu", cwd=folder)
        plain = cost_of([sys.executable, "-m", "convcheck.train", training], folder)
        yield [Ratio("A refresh of one format ÷ a plain run, in CPU time: ResNet-50", ours.cpu, plain.cpu, 12)]
