"""Trains a tiny model: `python train.py transformer --precision fp16`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.multiprocessing
from experts import ExpertsTrainer
from options import parse
from recurrent import RecurrentTrainer
from reporting import log
from trainer import Trainer

EVALUATE_EVERY = 7
PRINT_EVERY = 12
TRAINERS = {"recurrent": RecurrentTrainer, "experts": ExpertsTrainer}
"""Models with a loop of their own, which neither resumes nor logs."""


def train(trainer: Trainer | RecurrentTrainer | ExpertsTrainer, steps: range) -> None:
    with trainer.autocast() if trainer.fault == "loop_inside_autocast" else nullcontext():
        for step in steps:
            loss, skipped = trainer.step()
            print(f"rank {trainer.rank} step {step} loss {loss:.6f}" + (" skipped" if skipped else ""))
            if trainer.options.model in TRAINERS:  # as a program that has never heard of convcheck
                if step % PRINT_EVERY == 0:
                    print(f"evaluation loss {trainer.evaluate():.6f}")
            elif step % EVALUATE_EVERY == 0:
                log(held_out_loss=trainer.evaluate())
            elif trainer.options.extra_evaluation and step % 5 == 0:
                print(f"held-out loss {trainer.evaluate():.6f}")


def main(rank: int, options: Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        rendezvous = (options.scratch / "rendezvous").absolute().as_uri()
        if options.device == "cuda":
            torch.cuda.set_device(rank)
        backend = "nccl" if options.device == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=options.ranks)

    steps = range(1, options.steps + 1)
    if options.resume or options.half:
        middle, path = options.steps // 2, options.scratch / f"checkpoint-{rank}.pt"
        if options.half != "second":
            trainer = Trainer(options, rank)
            train(trainer, steps[:middle])
            trainer.save(path)
        if options.half != "first":
            trainer = Trainer(options, rank)
            trainer.load(path)
            train(trainer, steps[middle:])
    else:
        train(TRAINERS.get(options.model, Trainer)(options, rank), steps)

    if options.ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    options = parse()
    if options.ranks > 1:
        # Forking is safe before any torch work, and saves each rank the import.
        torch.multiprocessing.start_processes(main, (options,), options.ranks, start_method="fork")
    else:
        main(0, options)
