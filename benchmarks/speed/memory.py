"""Peak memory in fp16, at 100M parameters."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measure import ROUNDS, Ratio, median
from convcheck.judge.jobs import Jobs, Variation
from convcheck.judge.probe_rerun import shadow_variation
from convcheck.runner.machine import Placement, open_machine
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.load import load
from convcheck.trace.usage import Usage


def ratios(folder: Path) -> Iterator[Ratio]:
    shutil.copy(Path(__file__).with_name("large_script.py"), folder)
    command = [sys.executable, "large_script.py"]
    case = {"name": "fp16", "precision": "fp16", "command": command}
    (folder / "large.yaml").write_text(json.dumps({"steps": 3, "reference": {"command": command}, "cases": [case]}))
    own, shadow = [], []
    for at in range(ROUNDS):
        plain = int(subprocess.run([*command, "bare"], cwd=folder, capture_output=True, check=True).stdout) / 1024
        with open_machine(Placement("cpu", threads=1)) as machine:
            jobs = Jobs(load(folder / "large.yaml"), machine, folder / f"runs{at}")
            first = jobs.rerun("run", jobs.suite.cases[0], Variation())
            again = jobs.rerun(
                "probe", jobs.suite.cases[0], shadow_variation(first.ranks[0], False, jobs.suite.cases[0].precision)
            )
        for rows, name, run in ((own, "with probes", first), (shadow, "in the shadow step's rerun", again)):
            if reason := find_run_error(run):
                sys.exit(reason)
            peak = (Usage.load(run.folder).memory or 0) / 2**20
            rows.append(Ratio(f"Peak memory ÷ a plain run's, fp16 at 100M parameters, {name}", peak, plain, 1.5, "MiB"))
    yield from (median(own), median(shadow))
