import pytest

from convcheck.judge.checks.precision import describe_work
from convcheck.judge.jobs import Variation
from convcheck.runner.run_errors import find_run_error


def forced(lab, command):
    jobs = lab.jobs(steps=2, reference={"command": "x"}, cases=[{"name": "case", "command": command}])
    run = jobs.rerun("run", jobs.suite.cases[0], Variation(force_fp32=True))
    assert find_run_error(run) is None
    return run.ranks[0]


@pytest.mark.parametrize(
    ("way", "holds"), [("cast", "float32"), ("default", "float32"), ("built", "float32"), ("loaded", "bfloat16")]
)
def test_weights_are_widened_and_keep_all_the_bits_that_they_had(lab, way, holds):
    trace = forced(lab, f"python half_weights.py {way}")
    weight = trace.tensors["0.weight"][1]
    assert (describe_work(trace.records), weight.dtype, weight.start_holds) == ("100% fp32", "float32", holds)


@pytest.mark.slow
def test_a_sharding_policy_is_widened(lab):
    assert describe_work(forced(lab, "python sharded.py ranks=2 fsdp bf16").records) == "100% fp32"
