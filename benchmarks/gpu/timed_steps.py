"""Trains with or without the observer, and prints the peak memory and the mean time of the steps without probes.

Both modes use the same deterministic kernels, and no convcheck code runs in a bare step. The one batch stays on the
GPU, so that data loading cannot hide the observer's cost.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision

from convcheck.observe.numerics import tf32
from convcheck.observe.numerics.determinism import make_repeatable
from convcheck.observe.start import start
from convcheck.trace.run_plan import RUN_VARIABLE, ProbePlan, RunPlan


def train(precision: str, name: str, size: int, batch: int, steps: int) -> dict[str, float]:
    model = torchvision.models.get_model(name).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler = torch.amp.GradScaler("cuda", 2.0**8, enabled=precision == "fp16")
    images, labels = torch.randn(batch, 3, size, size).cuda(), torch.randint(1000, (batch,)).cuda()
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    first, marks = max(steps // 4, 1), []  # the probes run at the first step and the last
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=precision != "fp32"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step in (first, steps - 1):
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
    milliseconds = 1000 * (marks[1] - marks[0]) / (steps - 1 - first)
    return {"step": milliseconds, "peak memory": torch.cuda.max_memory_allocated() / 2**20}


def main(mode: str, precision: str, name: str, *sizes: str) -> None:
    size, batch, steps = map(int, sizes)
    with tempfile.TemporaryDirectory() as folder:
        if mode == "watched":
            os.environ[RUN_VARIABLE] = folder
            RunPlan(steps, probes=ProbePlan([1, steps])).save(Path(folder))
            start()
        else:
            make_repeatable(0)
            torch.use_deterministic_algorithms(True)  # the observer does this around attention
            tf32.set_tf32(False)
        print(json.dumps(train(precision, name, size, batch, steps)))


if __name__ == "__main__":
    main(*sys.argv[1:])
