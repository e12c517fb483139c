"""Fixtures for all tests. `lab` runs and judges the programs in tests/programs, and `cli` runs the command."""

import compileall
import functools
import gc
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import Cli
from hypothesis import Phase, settings
from shared_fork_servers import sharing_fork_servers
from shared_twins import SharedTwins

from convcheck.baseline import store
from convcheck.core import nvidia_smi
from convcheck.core.formats import TWIN_FORMATS, band_format
from convcheck.judge import record
from convcheck.judge.jobs import Jobs
from convcheck.judge.verdict import judge
from convcheck.runner import hardware
from convcheck.runner.machine import Placement, open_machine
from convcheck.suite.load import load

pytest_plugins = ["pytester"]
# Shrinking is off, since it takes minutes on the reports' examples.
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("quick")

REPOSITORY = Path(__file__).parent.parent
SMOKE_RECIPE = load(REPOSITORY / "suites" / "smoke.yaml").definition()["recipe"]


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, every worker would recompile the tests, and every run would recompile the package.
    sys.dont_write_bytecode = False
    compileall.compile_dir(REPOSITORY / "convcheck", quiet=2)
    _compile_dependencies()


def _compile_dependencies():
    """Do on all cores what `pip install --no-compile` left out. Guarded runs cannot write bytecode themselves."""
    torch = importlib.util.find_spec("torch")
    packages = Path(torch.origin).parents[1]
    if not os.path.exists(torch.cached) and os.access(packages, os.W_OK):
        unused = "/tests/|/transformers/models/"
        subprocess.run([sys.executable, "-m", "compileall", "-j", "0", "-x", unused, packages], capture_output=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and jax. The garbage collector would scan their objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _no_job_summary():
    """Under GitHub Actions, every test's run would otherwise add to the job's summary."""
    os.environ.pop("GITHUB_STEP_SUMMARY", None)


@pytest.fixture(autouse=True, scope="session")
def _shared_fork_servers():
    with sharing_fork_servers():
        yield


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture
def fewer_twins(monkeypatch):
    """Record baselines with half the twins. The bands are then less exact, which makes no test easier."""
    monkeypatch.setattr("convcheck.judge.record.TWINS", 4)


class Lab:
    """Judges cases of the programs in tests/programs. One fork server and one baseline serve many tests."""

    def __init__(self, machine, folder):
        self.machine, self.folder = machine, folder
        self.programs = Path(shutil.copytree(REPOSITORY / "tests" / "programs", folder / "programs"))
        self._baselines, self._count = {}, 0

    def jobs(self, **keys):
        self._count += 1
        path = self.programs / "suite.yaml"
        path.write_text(json.dumps({"steps": 20, "preload": True, "cases": [{"name": "x", "command": "x"}], **keys}))
        return Jobs(load(path), self.machine, self.folder / f"runs{self._count}")

    def baseline(self, reference="python mlp.py", formats=("fp16",), **keys):
        key = json.dumps([reference, formats, {"steps": 20, **keys}, record.TWINS])
        if key not in self._baselines:
            self._baselines[key] = record.record(self.jobs(reference={"command": reference}, **keys), list(formats))
        return self._baselines[key]

    def judge(self, command, reference="python mlp.py", suite=None, baseline=None, strict=False, **case):
        precision = next((word for word in shlex.split(command) if word in ("fp16", "bf16")), "fp32")
        case = {"name": "case", "command": command, "precision": precision, **case}
        baseline = baseline or self.baseline(reference, [band_format(case["precision"])], **suite or {})
        jobs = self.jobs(reference={"command": reference}, cases=[case], **suite or {})
        return judge(jobs, baseline, jobs.suite.cases[0], strict=strict)

    def mlp(self, words, **case):
        return self.judge(f"python mlp.py {words}", "python mlp.py" + " bn" * ("bn" in words.split()), **case)

    def watch(self, command, steps=3, **keys):
        """Run a program once under the observer, without judging it."""
        jobs = self.jobs(steps=steps, reference={"command": "x"}, cases=[{"name": "case", "command": command}], **keys)
        return jobs.rerun("run", jobs.suite.cases[0])

    def train(self, recipe, steps=3, **case):
        """Run the built-in trainer once, without judging it."""
        jobs = self.jobs(steps=steps, recipe=recipe, cases=[{"name": "case", **case}])
        return jobs.run(jobs.suite.cases[0])


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with open_machine(Placement("cpu", threads=1)) as machine:
        if "PYTEST_XDIST_WORKER" in os.environ:
            machine.runs = SharedTwins(machine.runs, tmp_path_factory.getbasetemp().parent / "twins")
        yield Lab(machine, tmp_path_factory.mktemp("lab"))


_cached_ask = functools.cache(lambda library, _variables, ask=hardware._ask: ask(library))


def _ask_once_for_each_stand_in(library):
    """Detecting GPUs imports torch and jax in new processes, and the answer depends only on these variables."""
    variables = [x for x in os.environ.items() if x[0].startswith(("STAND_IN_", "CUDA_VISIBLE_DEVICES"))]
    return _cached_ask(library, frozenset(variables))


@pytest.fixture(scope="module")
def stand_in():
    """Give every process that a test starts the CUDA stand-in, in place of any real GPU."""
    if importlib.metadata.version("torch").endswith("+cpu") or platform.machine() != "x86_64":
        pytest.skip("the stand-in needs a CUDA build of torch for x86-64")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONPATH", "PATH"):
            patch.setenv(name, str(REPOSITORY / "tests" / "cuda_stand_in"), prepend=os.pathsep)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        # Unlike CUDA, the stand-in can be set up after a fork, so its runs need not each import torch.
        patch.setattr("convcheck.runner.local._survives_a_fork", lambda gpus: True)
        patch.setattr("convcheck.judge.jobs._PRELOADED", ["after_fork", "torchvision", "convcheck.train.loop"])
        patch.setattr(hardware, "_ask", _ask_once_for_each_stand_in)
        nvidia_smi.ask.cache_clear()
        yield
    nvidia_smi.ask.cache_clear()


@pytest.fixture(scope="module")
def gpu(request):
    """Use the real GPU if there is one, and otherwise the stand-in."""
    if not hardware.detect("auto").gpus:
        request.getfixturevalue("stand_in")


@pytest.fixture(scope="module")
def cuda_lab(tmp_path_factory):
    """A lab on a CUDA device. Request the `gpu` or `stand_in` fixture before this one."""
    with open_machine(Placement("cuda", threads=1)) as machine:
        yield Lab(machine, tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def project(tmp_path, lab):
    """Put mlp.py and its recorded baseline in tmp_path, and return a function that writes mlp.yaml beside them."""
    shutil.copy(lab.programs / "mlp.py", tmp_path)
    (tmp_path / "baselines").mkdir()
    (tmp_path / "baselines" / "mlp.json").write_text(store.dumps(lab.baseline(formats=TWIN_FORMATS)))

    def write(cases, **keys):
        listed = [{"name": name, **({"command": x} if isinstance(x, str) else x)} for name, x in cases.items()]
        suite = {"steps": 20, "preload": True, "reference": {"command": "python mlp.py"}, "cases": listed, **keys}
        (tmp_path / "mlp.yaml").write_text(json.dumps(suite))
        return tmp_path / "mlp.yaml"

    return write


@pytest.fixture
def smoke_suite(tmp_path):
    """Return a function that writes a suite of the given cases, with the smoke suite's recipe and baseline."""

    def write(*cases):
        suite = {"steps": 24, "recipe": SMOKE_RECIPE, "baseline": str(REPOSITORY / "baselines" / "smoke.json")}
        (tmp_path / "built_in.yaml").write_text(json.dumps({**suite, "cases": cases}))
        return tmp_path / "built_in.yaml"

    return write


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    runner.close()
