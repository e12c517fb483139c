"""Runs each sharded layout with real ranks over gloo, and judges it against one process in fp32."""

import socket

import pytest

from convcheck.runner.run_errors import find_run_error

SUITE = {"steps": 12}


def judge(lab, words, **case):
    return lab.judge(f"python sharded.py {words}", "python sharded.py", suite=SUITE, **case)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "ranks=4 fsdp bf16 parts=2 offload",
        "ranks=4 fsdp tp sequence bf16",
        "ranks=2 redundancy bf16",
        "ranks=2 zero=2 fp16 power=20",
        "ranks=2 zero=3 bf16 parts=2",
    ],
)
def test_a_healthy_layout_passes(lab, fewer_twins, words):
    result = judge(lab, words, strict=True)
    assert (result.outcome, result.reason, result.findings) == ("passed", None, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fsdp clip_own_shards", "clipping"),
        ("fsdp averaged_twice", "gradient-scale"),
        ("fsdp same_batch", "duplicate-data"),
        ("tp drift", "rank-divergence"),
    ],
)
def test_a_fault_of_sharding(lab, fewer_twins, words, cause):
    assert judge(lab, f"ranks=2 {words}").cause == cause


@pytest.mark.slow
def test_fsdp1_cannot_be_judged(lab):
    assert "it is sharded with" in find_run_error(lab.watch("python sharded.py ranks=2 fsdp1"))


def two_agents(second):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"bash two_agents.sh {probe.getsockname()[1]} '{second}' sharded.py fsdp"


@pytest.mark.slow
def test_ranks_on_two_nodes(lab):
    run = lab.watch(two_agents("env"), spans_nodes=True)
    assert (find_run_error(run), [len(trace.steps) for trace in run.ranks]) == (None, [3, 3])
    assert "inherited: []" in (run.folder / "rank0.log").read_text()
    assert [path.name for path in run.folder.parent.iterdir()] == [run.folder.name]


@pytest.mark.slow
def test_a_node_that_does_not_see_the_output_folder(lab):
    run = lab.watch(two_agents("env CONVCHECK_RUN=/no/such/folder"), steps=30, spans_nodes=True)
    assert find_run_error(run).startswith(f"Of 2 ranks, 1 left no trace in {run.folder}.")
