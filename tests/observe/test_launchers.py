"""A run keeps to its own GPUs and ports."""

import os
import socket

import pytest

from convcheck.observe.launchers import keep_to_given_gpus
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.run_plan import GPUS_VARIABLE


@pytest.mark.parametrize(
    ("given", "named", "visible"),
    [
        ("2,3", "0,1", "2,3"),  # deepspeed --num_gpus 2
        ("2,3", None, "2,3"),  # deepspeed's own launcher process
        ("1,2", "0,1", "1,2"),
        ("GPU-a,GPU-b", "0", "GPU-a"),
        ("2", "0,1", "2"),
        ("", "0", ""),
        ("2,3", "3", "3"),  # a wrapper that gives each rank one of the run's GPUs
        ("2,3", "", ""),
        ("2,3", "-1", "-1"),
        (None, "0,1", "0,1"),  # a run that spans machines
    ],
)
def test_a_process_sees_only_the_runs_gpus(monkeypatch, given, named, visible):
    variables = {GPUS_VARIABLE: given, "CUDA_VISIBLE_DEVICES": named}
    monkeypatch.setattr(os, "environ", {name: value for name, value in variables.items() if value is not None})
    keep_to_given_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_a_script_cannot_give_a_gpu_to_a_run_on_the_cpu(lab, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    code = "import os; print([os.environ[x + '_VISIBLE_DEVICES'] for x in ('CUDA', 'HIP')])"
    run = lab.watch(["env", "CUDA_VISIBLE_DEVICES=0", "python", "-c", code])
    assert (run.folder / "rank0.log").read_text() == "['', '']\n"


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.mark.parametrize("option", ["--master-port {}", "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{}"])
def test_ranks_meet_although_their_fixed_port_is_taken(lab, taken_port, option):
    run = lab.watch(f"torchrun --nproc-per-node 2 {option.format(taken_port)} mlp.py", timeout=120)
    assert (find_run_error(run), len(run.ranks)) == (None, 2)
