"""The time of sharded cases, compared with running their commands without convcheck."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measure import ROUNDS, Ratio, cost_of, median
from convcheck.baseline.model import Baseline
from convcheck.judge.jobs import Jobs
from convcheck.judge.record import record
from convcheck.judge.verdict import judge
from convcheck.runner.machine import Placement, open_machine
from convcheck.suite.load import load
from convcheck.suite.model import Suite

_LAYOUTS = {"fsdp": "FSDP2", "tp": "Tensor-parallel"}
_LAUNCHER = [str(Path(sys.executable).with_name("torchrun")), "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]


def ratios(folder: Path) -> Iterator[Ratio]:
    shutil.copy(Path(__file__).with_name("sharded_script.py"), folder)
    # The cases use fp32, because half precision on a CPU is so slow that it would flatter the ratio.
    cases = [{"name": name, "command": [*_LAUNCHER, "sharded_script.py", name]} for name in _LAYOUTS]
    keys = {"steps": 40, "reference": {"command": "{python} sharded_script.py alone"}, "cases": cases}
    for preload in (True, False):
        (folder / f"{preload}.yaml").write_text(json.dumps(keys | {"preload": preload}))
    forked, afresh = load(folder / "True.yaml"), load(folder / "False.yaml")
    with open_machine(Placement("cpu", threads=1)) as machine:
        baseline = record(Jobs(forked, machine, folder / "reference"))
    for name, title in _LAYOUTS.items():
        rounds = []
        for _ in range(ROUNDS):
            bare = cost_of(forked.case(name).command or [], folder).seconds
            (_, whole), (own, both) = (_seconds(suite, baseline, name) for suite in (forked, afresh))
            rounds.append(
                [
                    Ratio(f"{title} case, with `preload` ÷ its bare command", whole, bare, 1.5),
                    Ratio("Without `preload`, its own run ÷ the same", own, bare, 1.5),
                    Ratio("Without `preload`, with the shadow step's rerun ÷ the same", both, bare, 1.5),
                ]
            )
        yield from (median(list(each)) for each in zip(*rounds, strict=True))


def _seconds(suite: Suite, baseline: Baseline, name: str) -> tuple[float, float]:
    """Return the seconds of the case's own run and of all its runs, including a new fork server's imports."""
    with tempfile.TemporaryDirectory() as folder, open_machine(Placement("cpu", threads=1)) as machine:
        jobs, case = Jobs(suite, machine, Path(folder)), suite.case(name)
        verdict = judge(jobs, baseline, case)
        if verdict.outcome != "passed":
            sys.exit(f"{name} did not pass: {verdict.reason or verdict.findings}")
        return jobs.run(case).ending.seconds, verdict.seconds
