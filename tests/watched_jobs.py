"""Runs variants of programs/long_job.py, plainly or with the sampler, and judges their samples."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import convcheck.observe
from convcheck.core.results import CaseResult
from convcheck.judge.monitor import Monitor, SampleReader

PROGRAM = Path(__file__).parent / "programs" / "long_job.py"
_BOOT = Path(convcheck.observe.__file__).parent / "boot"
_FORK_FOR_EACH = """
import gc; gc.disable()  # collections slow down the import of torch, and each fork
import atexit, json, os, runpy, sys, traceback, torch._dynamo
gc.freeze()
program, variants = sys.argv[1], json.loads(sys.argv[2])
for number, words in enumerate(variants):
    os.mkdir(str(number))
    if os.fork() == 0:
        os.chdir(str(number))
        for stream in (1, 2):
            os.dup2(os.open(str(stream), os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        sys.argv[1:] = words
        try:
            runpy.run_path(program)
        except BaseException:
            traceback.print_exc()
        atexit._run_exitfuncs()
        os._exit(0)
    os.wait()
os._exit(0)
"""


@dataclass
class Job:
    checksums: list[str]
    stderr: str
    result: CaseResult

    @property
    def findings(self):
        return [(x.cause, x.source and int(x.source.rpartition(":")[2])) for x in self.result.findings]

    @property
    def dropped(self):
        return {x.check: x.reason for x in self.result.not_checked if x.due}


def line_of(comment):
    return next(at for at, x in enumerate(PROGRAM.read_text().splitlines(), 1) if x.endswith(f"# {comment}"))


def run_jobs(folder, variants, every=None):
    """One interpreter forks for each variant, since importing torch takes longest. Without `every`, none is watched."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if every:
        path = os.pathsep.join([str(_BOOT), env.get("PYTHONPATH", "")])
        env |= {"CONVCHECK_WATCH": "samples", "CONVCHECK_WATCH_EVERY": str(every), "PYTHONPATH": path}
    arguments = [[*words.split(), *filter(None, [code and f"do={code}"])] for words, code in map(_split, variants)]
    command = [sys.executable, "-c", _FORK_FOR_EACH, PROGRAM, json.dumps(arguments)]
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=900)
    return {words: _read_job(folder / str(number)) for number, words in enumerate(variants)}


def _split(variant):
    return variant.partition(" do=")[::2]


def _read_job(folder):
    monitor = Monitor()
    SampleReader(folder / "samples").read_rest_into(monitor)
    stderr = re.sub(r"(?m)^W\d+ \S+ \d+ ", "", (folder / "2").read_text())  # the time and process of torch's log
    return Job(sorted((folder / "1").read_text().splitlines()), stderr, monitor.result())
