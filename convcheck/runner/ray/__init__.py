"""Runs jobs on a Ray cluster whose nodes share no file system.

`executor` is convcheck's end, and imports neither ray nor torch. It talks to `driver`, a process of its own, which
`dispatch`es each job to a `worker` on some node.
"""

from convcheck.runner.ray.executor import RayExecutor, connect

__all__ = ["RayExecutor", "connect"]
