"""Runs jobs on a Ray cluster whose nodes share no file system.

Start with `executor.py`, which is convcheck's end and imports neither ray nor torch. It talks to a separate process,
`driver.py`, which sends each job to a `worker.py` on some node. `nodes.py` works out what the nodes offer, and
`transfer.py` carries the working folder there and the traces back.
"""

from convcheck.runner.ray.executor import RayExecutor, connect

__all__ = ["RayExecutor", "connect"]
