"""What a cluster's nodes offer: the hardware that convcheck plans for, and the cores that one job may request."""

from __future__ import annotations

from dataclasses import dataclass

from convcheck import __version__
from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Hardware
from convcheck.runner.job import Job


@dataclass(frozen=True)
class Node:
    """A node, with the resources that it offers to Ray."""

    id: str
    name: str
    cores: int
    gpus: int


@dataclass(frozen=True)
class Survey:
    """What a node reports about itself."""

    version: str | None
    hardware: Hardware | None = None
    """None unless the node has the same version of convcheck as this machine."""


def describe_wrong_version(node: str, version: str | None) -> str:
    found = f"has convcheck {version}" if version else "cannot import convcheck"
    return (
        f"Ray node {node} {found}, and this machine has {__version__}. "
        "Install the same version in the environment from which `ray start` was run there."
    )


def combine_hardware(surveys: dict[Node, Survey], device: str) -> Hardware:
    """Return the hardware that a job can count on. Raise UsageError if a node would fail the jobs sent to it."""
    if not surveys:
        raise UsageError("No node of the Ray cluster offers a CPU. Add one with `ray start --address HOST:PORT`.")
    seen: dict[Node, Hardware] = {}
    for node, survey in surveys.items():
        if survey.hardware is None:
            raise UsageError(describe_wrong_version(node.name, survey.version))
        seen[node] = survey.hardware
    gpus = [] if device == "cpu" else max((found.gpus[: node.gpus] for node, found in seen.items()), key=len)
    if gpus or device == "cuda":
        for node, found in seen.items():
            if len(found.gpus) < node.gpus:  # Ray would still send GPU jobs to this node
                raise UsageError(
                    f"Ray node {node.name} offers {node.gpus} GPU(s), but torch finds {len(found.gpus)} there. "
                    + "".join(f"{message} " for message in found.unusable)
                    + "Install a CUDA build of torch on it, correct its --num-gpus, or use --device cpu."
                )
        if not gpus:
            raise UsageError(
                "--device cuda was asked for, but no node of the Ray cluster offers a GPU. Use --device cpu or auto."
            )
    # A job may land on any node that has what it asks for.
    eligible = {node: found for node, found in seen.items() if node.gpus or not gpus}
    no_xla = next((f"on Ray node {node.name}, {x.no_xla}" for node, x in eligible.items() if x.no_xla), None)
    no_nccl = next((f"on Ray node {node.name}, {x.no_nccl}" for node, x in eligible.items() if x.no_nccl), None)
    unusable = [f"Ray node {node.name}: {message}" for node, found in seen.items() for message in found.unusable]
    return Hardware("cuda" if gpus else "cpu", sum(node.cores for node in seen), gpus, no_xla, no_nccl, unusable)


def count_cores_to_request(job: Job, nodes: list[Node]) -> int:
    """Return 0 if no node can run the job. As on one machine, ranks may share cores but never GPUs."""
    most = max((node.cores for node in nodes if node.gpus >= job.gpus), default=0)
    return min(job.cores * job.threads, most)
