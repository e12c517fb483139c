"""Sharded cases against their bare commands."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measure import Ratio, cost_of
from convcheck.judge.jobs import Jobs
from convcheck.judge.machine import Placement, opened
from convcheck.judge.record import record
from convcheck.judge.verdict import judge
from convcheck.suite.load import load

_LAYOUTS = {"fsdp": "FSDP2", "tp": "Tensor-parallel"}
_LAUNCHER = [str(Path(sys.executable).with_name("torchrun")), "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]


def ratios(folder: Path) -> Iterator[Ratio]:
    shutil.copy(Path(__file__).with_name("sharded_script.py"), folder)
    # In fp32, since plain half precision on a CPU is so slow that it would flatter the ratio.
    cases = [{"name": name, "command": [*_LAUNCHER, "sharded_script.py", name]} for name in _LAYOUTS]
    suite = {"steps": 40, "preload": True, "reference": {"command": "{python} sharded_script.py alone"}, "cases": cases}
    (folder / "suite.yaml").write_text(json.dumps(suite))
    with opened(Placement("cpu", threads=1)) as machine:
        jobs = Jobs(load(folder / "suite.yaml"), machine, folder / "runs")
        baseline = record(jobs)
        for case in jobs.suite.cases:
            title, bare = _LAYOUTS[case.name], cost_of(case.command, folder).seconds
            yield Ratio(f"{title} case's run ÷ its bare command", jobs.run(case).ending.seconds, bare, 1.5)
            verdict = judge(jobs, baseline, case)
            if verdict.outcome != "passed":
                sys.exit(f"{case.name} did not pass: {verdict.reason or verdict.findings}")
            yield Ratio(f"{title} case with the shadow step's rerun ÷ the same", verdict.seconds, bare, 1.5)
