"""`python -m convcheck.train JSON`: one rank of the built-in trainer."""

from __future__ import annotations

import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch._dynamo.exc import BackendCompilerFailed

from convcheck.suite.schema import Training
from convcheck.trace import calls
from convcheck.trace.run_plan import SCRATCH_VARIABLE
from convcheck.train.factories import RecipeError
from convcheck.train.loop import Trainer
from convcheck.train.set_up import APEX_ORDER, OrderRefused
from convcheck.train.xla import NotLowered


def main(argument: str) -> None:
    training = Training.model_validate_json(argument)
    scratch = Path(os.environ.get(SCRATCH_VARIABLE) or tempfile.gettempdir())
    rank = int(os.environ.get("RANK", "0"))
    device = torch.device("cuda", rank) if training.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if {"ddp", "shard"} & set(training.options.resolved_order):
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=(scratch / f"rendezvous-{training.resume}").as_uri(),  # a file needs no free port
            rank=rank,
            world_size=training.options.ranks,
            timeout=timedelta(days=1),  # convcheck's own time-out can name the hung rank
        )
    try:
        Trainer(training, device).train(scratch)
    except OrderRefused as refusal:
        calls.refuse("init-order", f"{refusal} The right order is {APEX_ORDER}.")
    except RecipeError as error:
        sys.exit(f"The recipe cannot be trained: {error}")
    except BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, NotLowered):
            raise
        sys.exit(f"XLA cannot run this model, and nothing falls back to eager mode. {error.inner_exception}")
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    # The threads of gloo and XLA can abort an interpreter that is shutting down, which would be reported as a crash.
    sys.stdout.flush()
    os._exit(0)
