"""Prints the CPU seconds of one rank of the built-in trainer, with convcheck's kernels but without the observer.

It builds the model and evaluates it as often as the real run does. It takes only the first steps, and counts each later
one as their mean. Imports are left out, because they would flatter the ratio.
"""

import gc
import os
import statistics
import sys
import time

from convcheck.observe.start import apply_numerics
from convcheck.trace.run_plan import Numerics
from convcheck.train.__main__ import main
from convcheck.train.loop import Trainer

_WARM_UP_STEPS, _TIMED_STEPS = 2, 4
seconds_of_steps: list[float] = []
steps_left_out = 0
take_step = Trainer.step


def timed_step(trainer: Trainer, number: int) -> None:
    global steps_left_out
    if number > _WARM_UP_STEPS + _TIMED_STEPS:
        steps_left_out += 1
        return
    began = time.process_time()
    take_step(trainer, number)
    seconds_of_steps.append(time.process_time() - began)


if __name__ == "__main__":
    Trainer.step = timed_step  # type: ignore[method-assign, assignment]
    gc.freeze()  # as in the server that the trainer is forked from
    began = time.process_time()
    kernels = apply_numerics(Numerics(tf32="never"))
    main(sys.argv[1])
    later_steps = steps_left_out * statistics.mean(seconds_of_steps[_WARM_UP_STEPS:])
    print(time.process_time() - began + later_steps, flush=True)
    os._exit(0)  # the real trainer also skips the interpreter's shutdown
