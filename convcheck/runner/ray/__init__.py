"""Runs jobs on a Ray cluster whose nodes share no file system.

Start with `executor.py`, which runs in convcheck's process and imports neither ray nor torch. A separate process,
`driver.py`, sends each job to a `worker.py` on some node. `nodes.py` works out what the nodes offer, and
`transfer.py` copies the working folder to them and the traces back.
"""

from convcheck.runner.ray.executor import RayExecutor, connect

__all__ = ["RayExecutor", "connect"]
