"""Peak memory in fp16, at 100M parameters."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.measure import Ratio, Rounds
from convcheck.judge.jobs import Jobs
from convcheck.runner.machine import Placement, open_machine
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.load import load
from convcheck.trace.usage import Usage


def rounds(folder: Path) -> Rounds:
    shutil.copy(Path(__file__).with_name("large_script.py"), folder)
    command = [sys.executable, "large_script.py"]
    case = {"name": "fp16", "precision": "fp16", "command": command}
    (folder / "large.yaml").write_text(json.dumps({"steps": 3, "reference": {"command": command}, "cases": [case]}))
    suite = load(folder / "large.yaml")
    for number in itertools.count():
        plain = int(subprocess.run([*command, "bare"], cwd=folder, capture_output=True, check=True).stdout) / 1024
        with open_machine(Placement("cpu", threads=1)) as machine:
            run = Jobs(suite, machine, folder / f"runs{number}").run(suite.cases[0])
        if reason := find_run_error(run):
            sys.exit(reason)
        peak = (Usage.load(run.folder).memory or 0) / 2**20
        yield [Ratio("A case's peak memory ÷ a plain run's: fp16 at 100M parameters", peak, plain, 1.5, "MiB")]
