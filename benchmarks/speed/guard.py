"""What the file guard adds to a short watched run, at each of its levels that this machine allows."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.measure import Ratio, Rounds
from convcheck.runner import launch
from convcheck.runner.job import Job
from convcheck.runner.local import LocalExecutor
from convcheck.sandbox.policy import SANDBOX_VARIABLE, Level
from convcheck.trace.run_plan import ProbePlan, RunPlan

LEVELS = {
    "overlays": Level(overlays=True, interception=True),
    "interception only": Level(interception=True),
    "Python only": Level(),
}


def rounds(folder: Path) -> Rounds:
    """The guarded time includes starting the supervisor, and building and removing the guard's view of the files."""
    (project := folder / "project").mkdir()
    script = Path(__file__).with_name("short_script.py").read_text()
    (project / "train.py").write_text(f'{script}torch.save(model.state_dict(), "last.pt")\n')
    job = Job([[sys.executable, "train.py"]], str(project), RunPlan(40, probes=ProbePlan([1, 40])), is_command=True)
    executor, outputs = LocalExecutor(1, []), (folder / f"run{number}" for number in itertools.count())
    allowed = executor.level
    while True:
        ratios = []
        for name, level in LEVELS.items():
            if level.overlays <= allowed.overlays and level.interception <= allowed.interception:
                executor.level = level
                seconds = _at_once(executor, job, next(outputs), next(outputs))
                ratios.append(Ratio(f"A short run under the file guard ÷ without it: {name}", *seconds, 1.05))
        yield ratios


def _at_once(executor: LocalExecutor, job: Job, first: Path, second: Path) -> tuple[float, float]:
    """Time a guarded and an unguarded run concurrently, so that drift in the machine's speed affects both equally."""
    with ThreadPoolExecutor() as pool:
        unguarded = pool.submit(_unguarded, job, second)
        return _guarded(executor, job, first), unguarded.result()


def _guarded(executor: LocalExecutor, job: Job, output: Path) -> float:
    began = time.perf_counter()
    if (ending := executor.run(job, output)).status != "finished":
        sys.exit(f"The run did not finish: {ending}")
    return time.perf_counter() - began


def _unguarded(job: Job, output: Path) -> float:
    output.mkdir()
    job.run_plan.save(output)
    with tempfile.TemporaryDirectory() as scratch:
        ((process,),) = launch.build_stages(job, output, Path(scratch), gpus=[], port=0)
        del process.env[SANDBOX_VARIABLE]
        shutil.copy(Path(job.cwd, "train.py"), scratch)
        began = time.perf_counter()
        subprocess.run(process.argv, cwd=scratch, env=process.env, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began
