"""How often `check` starts a program on a GPU, as the program itself counts it."""

import re

import pytest

from convcheck.api.check import CheckRequest, check_command
from convcheck.api.first_look import Program
from convcheck.judge.progress import Progress
from convcheck.runner.machine import Placement

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("gpu")]


def test_a_healthy_program_starts_as_often_as_was_announced(repository, tmp_path, monkeypatch):
    # Other tests let the stand-in fork, which CUDA does not allow.
    monkeypatch.setattr("convcheck.runner.local._survives_a_fork", lambda gpus: not gpus)
    monkeypatch.chdir(tmp_path)
    source = (repository / "tests" / "programs" / "on_cuda.py").read_text()
    (tmp_path / "counts.py").write_text(f'print(file=open("launches", "a"))\n{source}')
    (tmp_path / "launches").write_text("")
    progress, remarks = Progress(), []
    progress.remark = remarks.append

    program = Program(["python", "counts.py", "fp16"], writable=["launches"])
    request = CheckRequest(program, steps=12, placement=Placement("cuda", threads=1))
    [result] = check_command(request, tmp_path / "out", progress).results.cases

    assert (result.outcome, "the loss curve" in result.checks) == ("passed", True), (result.reason, result.findings)
    assert result.band_used < 1  # the probes must not change the dropout masks of the program's RNN
    launches = len((tmp_path / "launches").read_text())
    assert launches == int(re.search(r"about (\d+) times", " ".join(remarks))[1]) <= 6
