"""What the nodes offer: the hardware that convcheck plans for, and what one job may ask of them."""

from __future__ import annotations

from dataclasses import dataclass

from convcheck import __version__
from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Hardware
from convcheck.runner.job import Job


@dataclass(frozen=True)
class Node:
    """As Ray knows it."""

    id: str
    name: str
    cores: int
    gpus: int


@dataclass(frozen=True)
class Survey:
    """What a node says of itself."""

    version: str | None
    hardware: Hardware | None = None
    """None unless its convcheck is the same as ours."""


def wrong_version(node: str, version: str | None) -> str:
    found = f"has convcheck {version}" if version else "cannot import convcheck"
    return (
        f"Ray node {node} {found}, and this machine has {__version__}. "
        "Install the same version in the environment from which `ray start` was run there."
    )


def describe(surveys: dict[Node, Survey], device: str) -> Hardware:
    if not surveys:
        raise UsageError("No node of the Ray cluster offers a CPU. Add one with `ray start --address HOST:PORT`.")
    seen: dict[Node, Hardware] = {}
    for node, survey in surveys.items():
        if survey.hardware is None:
            raise UsageError(wrong_version(node.name, survey.version))
        seen[node] = survey.hardware
    gpus = [] if device == "cpu" else max((found.gpus[: node.gpus] for node, found in seen.items()), key=len)
    if gpus or device == "cuda":
        for node, found in seen.items():
            if len(found.gpus) < node.gpus:  # Ray would send jobs there all the same
                raise UsageError(
                    f"Ray node {node.name} offers {node.gpus} GPU(s), but torch finds {len(found.gpus)} there. "
                    + "".join(f"{words} " for words in found.unusable)
                    + "Install a CUDA build of torch on it, correct its --num-gpus, or use --device cpu."
                )
        if not gpus:
            raise UsageError(
                "--device cuda was asked for, but no node of the Ray cluster offers a GPU. Use --device cpu or auto."
            )
    # A job may land on any node that has what it asks for.
    takers = {node: found for node, found in seen.items() if node.gpus or not gpus}
    no_xla = next((f"on Ray node {node.name}, {x.no_xla}" for node, x in takers.items() if x.no_xla), None)
    no_nccl = next((f"on Ray node {node.name}, {x.no_nccl}" for node, x in takers.items() if x.no_nccl), None)
    unusable = [f"Ray node {node.name}: {words}" for node, found in seen.items() for words in found.unusable]
    return Hardware("cuda" if gpus else "cpu", sum(node.cores for node in seen), gpus, no_xla, no_nccl, unusable)


def cores_to_ask(job: Job, nodes: list[Node]) -> int:
    """0 if no node can run the job. Ranks share cores where there are too few, as they do locally, but never GPUs."""
    most = max((node.cores for node in nodes if node.gpus >= job.gpus), default=0)
    return min(job.cores * job.threads, most)
