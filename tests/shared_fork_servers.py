"""Keeps convcheck's fork servers alive for the whole test session.

A fork server takes seconds to import torch, and every call of `convcheck.run` or of a command would start its own.
Tests that run convcheck in a new process (see command_line.py) still cover how the servers start and stop.
"""

import contextlib
import os
import threading
from collections import defaultdict
from dataclasses import replace
from unittest import mock

from convcheck.core.secrets import masked
from convcheck.judge.jobs import _PRELOADED
from convcheck.runner.fork_server import ForkServers


class _SharedServers(ForkServers):
    def __init__(self):
        super().__init__()
        self._sharing = threading.Lock()

    def connect(self, job):
        # Each environment has a server of its own, but no library reads a test's made-up password as it loads.
        job = replace(job, env={name: value for name, value in job.env.items() if masked(name, value) == value})
        # Only the built-in trainer uses these modules, and a larger server makes every fork slower.
        if job.is_command and job.preload == _PRELOADED:
            job = replace(job, preload=[])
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
