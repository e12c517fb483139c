"""Keeps a run on the GPUs that convcheck gave it and on ports of its own, whatever its launcher chooses.

convcheck sets CUDA_VISIBLE_DEVICES and MASTER_PORT for each run, but launchers and scripts overwrite them. For example,
`deepspeed --num_gpus 2` always takes GPUs 0 and 1, and port 29500. Concurrent runs would then collide with each other,
and with the user's real job. A run that spans several machines is left as it is.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from convcheck.core.ports import find_free_port
from convcheck.sandbox.policy import SANDBOX_VARIABLE
from convcheck.sandbox.scratch import Mailbox
from convcheck.trace.run_plan import GPUS_VARIABLE


def keep_to_given_gpus() -> None:
    """If this process was started with other GPUs than the run's, give it as many of the run's own in their place."""
    if (given := os.environ.get(GPUS_VARIABLE)) is None:
        return
    own, named = given.split(","), os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = given
    elif named not in ("", "-1") and not set(named.split(",")) <= set(own):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own[: len(named.split(","))])


def use_free_ports(distributed: Any) -> None:
    """Patch `torch.distributed.TCPStore`, through which ranks meet, to use a free port for each port asked for."""
    if not distributed.is_available():
        return
    original = distributed.TCPStore.__init__

    @functools.wraps(original)
    def __init__(store: Any, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        # The variables are read only now, because a fork server applies this patch before it has a run.
        if GPUS_VARIABLE not in os.environ or kwargs.get("master_listen_fd") is not None:
            original(store, host_name, port, *args, **kwargs)
            return
        original(store, host_name, _agree_on_port(port, find_free_port()) if port else 0, *args, **kwargs)
        _agree_on_port(store.port, store.port)  # torchrun may pass the real port on to its ranks

    distributed.TCPStore.__init__ = __init__


def _agree_on_port(wanted: int, proposed: int) -> int:
    """Return the port that the first process of the run proposed in place of `wanted`. Creating a link is atomic."""
    link = Mailbox(os.environ[SANDBOX_VARIABLE]).port(wanted)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(str(proposed))
    return int(os.readlink(link))
