"""Ray's driver, in a process of its own.

Ray prints from C++, takes over signals, and ends its process when the head is lost. None of that reaches convcheck.
However convcheck dies, this process reads end-of-file and cancels every job.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import ray

from convcheck.core.errors import UsageError
from convcheck.runner.hardware import Hardware
from convcheck.runner.job import Ending, Job
from convcheck.runner.ray import worker
from convcheck.runner.ray.dispatch import Dispatcher
from convcheck.runner.ray.executor import CLOSING_SECONDS
from convcheck.runner.ray.nodes import describe
from convcheck.runner.ray.survey import living_nodes, survey

_JOINING_SECONDS = 15
_SURVEY_SECONDS = 120  # a node with GPUs imports torch, perhaps from a cold disk


def join(address: str, device: str) -> tuple[Hardware, int]:
    """The cluster's hardware, and how many jobs it can run at once."""
    # Ray's calls take no time limit. The alarm ends this process, and convcheck says why.
    signal.alarm(_JOINING_SECONDS)
    try:
        ray.init(address, log_to_driver=False, runtime_env={"env_vars": worker.ENVIRONMENT})
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"The Ray cluster at {address} cannot be joined: {reason}") from None
    signal.alarm(_SURVEY_SECONDS)
    surveys = survey(living_nodes(), device)
    signal.alarm(0)
    hardware = describe(surveys, device)
    return hardware, sum(node.cores for node in surveys if node.gpus or not hardware.gpus)


def serve(convcheck: Connection) -> None:
    dispatcher, sending = Dispatcher(), threading.Lock()

    def answer(ticket: int, job: Job, folder: Path) -> None:
        try:
            ending = dispatcher.run(job, folder)
        except Exception as error:  # whatever Ray raises, a thread of convcheck's is waiting
            ending = Ending("unstarted", detail=f"Ray raised {type(error).__name__}: {' '.join(str(error).split())}")
        with sending, contextlib.suppress(OSError):
            convcheck.send((ticket, ending))

    threads: list[threading.Thread] = []
    with contextlib.suppress(EOFError, OSError):
        while order := convcheck.recv():
            threads = [*filter(threading.Thread.is_alive, threads), threading.Thread(target=answer, args=order)]
            threads[-1].start()
    signal.alarm(CLOSING_SECONDS)  # a node that hangs must not keep us; its workers end when their driver has
    dispatcher.close()
    for thread in threads:
        thread.join()


def main(convcheck: Connection, address: str, device: str) -> None:
    try:
        convcheck.send(join(address, device))
    except UsageError as error:
        convcheck.send(error)
    else:
        serve(convcheck)
    ray.shutdown()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), *sys.argv[2:])
    os._exit(0)
