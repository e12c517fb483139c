"""One rank of the built-in trainer, bare or observed, under the same numerics. Prints its times and peak memory."""

import gc
import json
import os
import resource
import sys
import time

from convcheck.observe import process
from convcheck.observe.start import apply_numerics, start
from convcheck.trace.watch import Numerics
from convcheck.train.__main__ import main
from convcheck.train.loop import Trainer


def timed(mode: str, training: str) -> None:
    steps: list[float] = []
    step = Trainer.step

    def timed_step(self: Trainer, number: int) -> None:
        began = time.process_time()
        step(self, number)
        steps.append(time.process_time() - began)

    Trainer.step = timed_step  # type: ignore[method-assign, assignment]
    gc.freeze()  # as in the server that the trainer is forked from
    began = time.process_time()  # after the imports, which would flatter the ratios

    def report(*_: object) -> None:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps({"steps": steps, "total": time.process_time() - began, "memory": memory}), flush=True)
        os._exit(0)  # the real trainer also skips interpreter shutdown

    process.end = report  # type: ignore[assignment]  # the observer ends a shadow step's rerun early
    kernels = start() if mode == "observed" else apply_numerics(Numerics(tf32="never"))
    main(training)
    del kernels  # held until now, because freeing it unregisters the replacement kernels
    report()


if __name__ == "__main__":
    timed(*sys.argv[1:])
