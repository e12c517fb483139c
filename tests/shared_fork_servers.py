"""Keeps convcheck's fork servers alive for the whole test session.

A fork server takes seconds to import torch, and every call of `convcheck.run` or of a command would start its own.
Tests that run convcheck in a new process (see command_line.py) still cover how the servers start and stop.
"""

import contextlib
import os
import threading
from collections import defaultdict
from unittest import mock

from convcheck.runner.fork_server import ForkServers


class _SharedServers(ForkServers):
    def __init__(self):
        super().__init__()
        self._sharing = threading.Lock()

    def connect(self, job):
        with self._sharing:
            return super().connect(job)

    def close(self):
        """Leave the servers running for the next executor."""


@contextlib.contextmanager
def sharing_fork_servers():
    # The CUDA stand-in is loaded through PYTHONPATH, so its tests get servers of their own.
    by_path = defaultdict(_SharedServers)
    with mock.patch("convcheck.runner.local.ForkServers", lambda: by_path[os.environ.get("PYTHONPATH")]):
        yield
    for servers in by_path.values():
        ForkServers.close(servers)
