"""Asks each node what it has."""

from __future__ import annotations

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from convcheck import __version__
from convcheck.core.errors import UsageError
from convcheck.runner.ray.nodes import Node, Survey


def living_nodes() -> list[Node]:
    """Those that take jobs."""
    nodes = []
    for node in ray.nodes():
        cores, gpus = (int(node.get("Resources", {}).get(name, 0)) for name in ("CPU", "GPU"))
        if node["Alive"] and cores:
            nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], cores, gpus))
    return nodes


def survey(nodes: list[Node], device: str) -> dict[Node, Survey]:
    # A nested function travels as code, not by name, so it also runs where convcheck is missing or different.
    def look(wanted: str, device: str) -> tuple[str | None, Any]:
        try:
            import convcheck

            if convcheck.__version__ != wanted:
                return convcheck.__version__, None
            from convcheck.runner.hardware import detect
        except (ImportError, AttributeError):
            return None, None
        return wanted, detect(device)

    task = ray.remote(look)
    asked = {
        node: task.options(
            num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote(__version__, "auto" if node.gpus and device != "cpu" else "cpu")
        for node in nodes
    }
    surveys = {}
    for node, answer in asked.items():
        try:
            surveys[node] = Survey(*ray.get(answer))
        except ray.exceptions.RayTaskError as error:
            raise UsageError(f"convcheck does not work on Ray node {node.name}: {error.cause!r}.") from None
        except ray.exceptions.RayError:
            continue  # it has died, and Ray had not noticed yet
    return surveys
