import pytest

from convcheck import __version__
from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Gpu, Hardware
from convcheck.runner.job import Job
from convcheck.runner.ray.nodes import Node, Survey, combine_hardware, count_cores_to_request
from convcheck.trace.run_plan import RunPlan


def node(name, offered=0, found=0, jax=True):
    gpus = [Gpu(str(at), name, 8) for at in range(found)]
    return {Node(name, name, 4, offered): Survey(__version__, Hardware("cpu", 64, gpus, None if jax else "no jax"))}


def test_the_gpus_are_those_that_the_best_node_offers():
    hardware = combine_hardware(node("a", 1, 8) | node("b", 2, 4) | node("c"), "auto")
    assert (hardware.device, hardware.cores, [gpu.name for gpu in hardware.gpus]) == ("cuda", 12, ["b", "b"])


def test_jax_must_be_on_every_node_that_could_get_the_job():
    surveys = node("gpu", 1, 1) | node("head", jax=False)
    assert combine_hardware(surveys, "auto").no_xla is None
    assert combine_hardware(surveys, "cpu") == Hardware("cpu", 8, [], no_xla="on Ray node head, no jax")


def test_gpus_that_torch_cannot_use_are_not_planned_for():
    assert combine_hardware(node("a", 2, 0), "auto").device == "cpu"
    with pytest.raises(UsageError, match=r"node a offers 2 GPU\(s\), but torch finds 0"):
        combine_hardware(node("a", 2, 0) | node("b", 1, 1), "auto")


def test_a_node_without_convcheck_is_named():
    with pytest.raises(UsageError, match="node bare cannot import convcheck"):
        combine_hardware(node("a") | {Node("1", "bare", 1, 0): Survey(None)}, "cpu")


def test_a_cluster_without_cpus_is_refused():
    with pytest.raises(UsageError, match="offers a CPU"):
        combine_hardware({}, "cpu")


@pytest.mark.parametrize(("gpus", "cores"), [(0, 6), (2, 4), (3, 0)])
def test_a_job_asks_for_no_more_cores_than_a_node_with_its_gpus_has(gpus, cores):
    job = Job([], ".", RunPlan(steps=1), cores=2, threads=3, gpus=gpus)
    assert count_cores_to_request(job, [Node("1", "a", 16, 0), Node("2", "b", 4, 2)]) == cores
