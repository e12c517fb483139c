"""Set-up, one training step, and the checkpoint. Each fault stands where a user would make it."""

from __future__ import annotations

import copy
import math
import random
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import data
import kernels
import models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from options import LEFTOVER_RECIPE, RECIPES
from precision import DTYPES, OTHER_DEVICE, MasterWeights, cast, make_scaler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tracking import Accuracy, Average

AUXILIARY_WEIGHT = 1e-4
WARM_UP = 5
SPIKE_AT = 11
"""The position of the batch at which some variants provoke an overflow."""


class Trainer:
    def __init__(self, options: Namespace, rank: int) -> None:
        self.options, self.rank, self.fault = options, rank, options.fault
        self.recipe = LEFTOVER_RECIPE if self.fault == "leftover_recipe" else RECIPES[options.model]
        self.draw = data.sentences if options.model == "transformer" else data.images
        self.position = 0

        self.model = self.wrapped = models.build(options, rank).to(options.device)
        kernels.swap_kernels(self.model, self.fault)
        if options.ranks > 1 and options.reduce == "ddp-first":
            self.wrapped = DistributedDataParallel(self.model)
        if options.level != "O1":
            keep_batch_norm = options.level == "O2" and self.fault != "batch_norm_in_half"
            cast(self.model, DTYPES[options.precision], keep_batch_norm)

        self.optimizer = self.make_optimizer()
        self.masters = MasterWeights(self.optimizer, enabled=options.level == "O2")
        self.scaler = make_scaler(options)
        self.scheduler = LambdaLR(self.optimizer, self.rate_factor)
        if self.fault == "optimizer_rebuilt":
            self.optimizer = self.make_optimizer()
        elif self.fault == "groups_replaced":
            self.scheduler = GroupScheduler(self.scheduler)
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # as apex's initialize does
        elif self.fault == "weights_assigned":
            self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=True)
        elif self.fault == "head_replaced":
            self.model.head = copy.deepcopy(self.model.head)

        if options.ranks > 1 and options.reduce == "ddp":
            self.wrapped = DistributedDataParallel(self.model)
        if options.compile:
            self.wrapped = torch.compile(self.wrapped, backend=kernels.backend(options.compile, self.fault))
        self.evaluated = copy.deepcopy(self.model) if self.fault == "evaluates_old_copy" else self.model
        self.accuracy = Accuracy().to(options.device) if options.metric_module else None
        average_dtype = DTYPES[options.precision] if options.average == "half" else torch.float32
        self.average = Average(self.model, average_dtype) if options.average else None

    def make_optimizer(self) -> Optimizer:
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.recipe.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        kernel = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
        settings = {"lr": self.recipe.rate, **kernel[self.options.optimizer_kernel]}
        if self.recipe.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, **settings)
        return torch.optim.AdamW(groups, **settings)

    def rate_factor(self, step: int) -> float:
        if step < WARM_UP:
            return (step + 1) / WARM_UP
        return 0.6 + 0.4 * math.cos(math.pi * (step - WARM_UP) / (self.options.steps - WARM_UP))

    def autocast(self) -> torch.autocast:
        options = self.options
        device = OTHER_DEVICE[options.device] if self.fault in ("autocast_for_cuda", "amp_for_cuda") else options.device
        enabled = options.precision != "fp32" and options.level == "O1"
        return torch.autocast(device, DTYPES[options.precision] if enabled else None, enabled)

    def step(self) -> tuple[float, bool]:
        """This rank's loss, and whether the step was skipped."""
        fault, scaler, optimizer = self.fault, self.scaler, self.optimizer
        scale = scaler.get_scale()
        if fault != "never_cleared":
            optimizer.zero_grad()
        loss = self.accumulate(self.next_batch())
        self.masters.take_gradients()

        if fault == "clip_before_unscale":
            self.clip()
        scaler.unscale_(optimizer)
        if self.options.reduce == "hand":
            self.average_by_hand()
        if fault in ("unscaled_twice", "averaged_twice"):
            for grad in self.gradients():
                grad.div_(scale if fault == "unscaled_twice" else self.options.ranks)
        if fault != "clip_before_unscale" and not (fault == "only_rank_0_clips" and self.rank):
            self.clip()

        scaler.step(optimizer)
        self.masters.copy_to_model()
        if fault == "scale_pinned":
            scaler.update(new_scale=scale)
        else:
            scaler.update()
        skipped = scaler.get_scale() < scale
        if not skipped or fault == "scheduler_ignores_skips":
            self.scheduler.step()
        if self.average:
            self.average.update(self.model)
        self.position += 1
        return loss, skipped

    def next_batch(self) -> data.Batch:
        batch = self.draw(self.options.seed, self.position)
        rows = len(batch.inputs)
        if self.fault == "same_batch_on_every_rank":
            return batch.rows(torch.arange(rows) % (rows // self.options.ranks))
        if self.fault == "unordered_sums":  # the same terms in an order that no seed fixes, as with atomic adds
            return batch.rows(torch.tensor(random.SystemRandom().sample(range(rows), rows)))
        if self.fault == "classes_renumbered":  # class folders listed in another order
            renumbered = (batch.targets + 1) % data.CLASSES
            return batch._replace(targets=renumbered.where(batch.targets != data.IGNORED, data.IGNORED))
        if self.fault == "labels_misaligned":  # an off-by-one between the files of samples and of labels
            return batch._replace(targets=batch.targets.roll(1, 0))
        if self.fault == "unseeded_noise":
            draws = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
            return batch._replace(noise=data.uniform(batch.noise.shape, draws))
        return batch

    def accumulate(self, batch: data.Batch) -> float:
        options, total = self.options, 0.0
        parts = batch.split(options.ranks)[self.rank].to(options.device).split(options.micro_batches)
        for part in parts:
            # Every labelled token of the global batch weighs the same, once the ranks are averaged.
            count = part.labelled() * len(parts) if self.fault == "mean_of_means" else batch.labelled() / options.ranks
            defer = part is not parts[-1] and isinstance(self.wrapped, DistributedDataParallel)
            with self.wrapped.no_sync() if defer else nullcontext():
                with self.autocast():
                    logits, auxiliary = self.forward(part)
                    if self.fault == "softmax_twice":
                        logits = logits.softmax(-1)
                    loss = (summed_loss(logits, part) + AUXILIARY_WEIGHT * summed_loss(auxiliary, part)) / count
                self.scaler.scale(loss).backward()
            total += loss.item()
            if self.accuracy:
                print(f"accuracy so far {self.accuracy(logits, part.targets):.4f}")
        return total

    def forward(self, part: data.Batch) -> tuple[Tensor, Tensor]:
        inputs = part.inputs.to(memory_format=torch.channels_last) if self.options.channels_last else part.inputs
        if self.fault in ("no_grad_forward_first", "no_grad_fills_layer_cache"):  # pseudo-labels, say
            self.model.eval()
            with torch.no_grad():
                self.model(inputs, part.noise)
            self.model.train()
        spike = self.position == SPIKE_AT
        if spike and self.fault == "activation_spike":
            # BatchNorm would undo this factor. In fp16 the activation overflows first.
            with self.model.down[0].register_forward_hook(lambda _module, _inputs, output: output * 1e5):
                return self.model(inputs, part.noise)
        logits, auxiliary = (self.model if self.fault == "ddp_bypassed" else self.wrapped)(inputs, part.noise)
        if spike and self.fault == "overflow_not_shared" and self.rank == 1:
            logits.register_hook(lambda grad: grad * 2**14)
        return logits, auxiliary

    def gradients(self) -> list[Tensor]:
        return [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]

    def clip(self) -> None:
        if self.recipe.clip:
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self.recipe.clip)

    def average_by_hand(self) -> None:
        """In fp16 it needs the hand-written scaler, whose verdict on this rank's gradients it shares."""
        grads = self.gradients()
        overflowed = getattr(self.scaler, "overflowed", False)
        flat = torch.cat([grad.flatten() for grad in grads]) / self.options.ranks
        if overflowed:
            flat.zero_()
        dist.all_reduce(flat)
        for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view_as(grad))
        if self.options.precision == "fp16" and self.fault != "overflow_not_shared":
            votes = torch.tensor(int(overflowed), device=self.options.device)
            dist.all_reduce(votes)
            self.scaler.overflowed = bool(votes)

    @torch.no_grad()
    def evaluate(self) -> float:
        batch = self.draw(self.options.seed, data.HELD_OUT).to(self.options.device)
        self.evaluated.eval()
        with self.autocast():
            logits, _ = self.evaluated(batch.inputs, batch.noise)
        self.evaluated.train()
        return summed_loss(logits, batch).item() / batch.labelled()

    def stateful(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "masters", "optimizer", "scheduler", "scaler")}

    def save(self, path: Path) -> None:
        state = {name: part.state_dict() for name, part in self.stateful().items()}
        torch.save(state | {"position": self.position}, path)

    def load(self, path: Path) -> None:
        state = torch.load(path)
        forgotten = {"scaler_forgotten": "scaler", "masters_forgotten": "masters", "masters_from_half": "masters"}
        if self.fault == "optimizer_state_forgotten":  # the rate is restored, and the moments start again from zero
            state["optimizer"]["state"] = {}
        for name, part in self.stateful().items():
            if name != forgotten.get(self.fault):
                part.load_state_dict(state[name])
        if self.fault == "masters_from_half":
            self.masters.copy_from_model()
        if self.fault != "position_forgotten":
            self.position = state["position"]


class GroupScheduler:
    """Follows a schedule, but holds the optimizer's groups instead of the optimizer, as ignite's schedulers did."""

    def __init__(self, schedule: LambdaLR) -> None:
        self.groups = schedule.optimizer.param_groups
        self.factor = schedule.lr_lambdas[0]
        self.steps = 0

    def step(self) -> None:
        self.steps += 1
        for group in self.groups:
            group["lr"] = group["initial_lr"] * self.factor(self.steps)


def summed_loss(logits: Tensor, batch: data.Batch) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), batch.targets.flatten(), reduction="sum")
