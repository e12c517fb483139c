"""A regression with experts, which converges half-way. A shuffling DataLoader feeds it for several epochs."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from data import centred, generator
from models import initialise
from options import RECIPES
from precision import DTYPES, make_scaler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SAMPLES, BATCH = 320, 32
FEATURES, OUTPUTS, EXPERTS = 8, 4, 12
NOISE_STREAMS = 2
"""One for each rank. A single process draws both, so that every sample meets the same noise in either set-up."""
SIDE_WEIGHT = 0.01


def samples(seed: int) -> TensorDataset:
    draws = generator(seed, 0)
    inputs = 2 * centred((SAMPLES, FEATURES), draws)
    targets = inputs @ centred((FEATURES, OUTPUTS), draws) + 0.5 * centred((SAMPLES, OUTPUTS), draws)
    return TensorDataset(inputs, targets)


class InjectLoss(torch.autograd.Function):
    """Starts the backward of a side loss from within the model, as Megatron-LM does for its routers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, side_loss: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, torch.full((), ctx.scale, device=grad.device), None


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.noise_streams: list[torch.Generator] = []
        self.shared = nn.Linear(FEATURES, OUTPUTS)
        self.router = nn.Linear(FEATURES, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(FEATURES, OUTPUTS) for _ in range(EXPERTS))
        self.injected_at: float | None = None
        """The loss scale, where the side loss is injected in backward."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            shape = len(x) // len(self.noise_streams), FEATURES
            noise = torch.stack([torch.randn(shape, generator=stream) for stream in self.noise_streams], 1)
            x = x + 0.05 * noise.flatten(0, 1).to(x.device)
        scores = self.router(x).float()
        gates, chosen = scores.softmax(1).max(1)
        y = self.shared(x).float()
        for index in chosen.unique().tolist():  # an expert with no token does not run, and gets no gradient
            rows = (chosen == index).nonzero()[:, 0]
            y = y.index_add(0, rows, gates[rows, None] * self.experts[index](x[rows]))
        side_loss = SIDE_WEIGHT * scores.logsumexp(1).square().mean()
        if self.injected_at:
            return InjectLoss.apply(y, side_loss, self.injected_at), side_loss.detach()
        return y, side_loss


class ExpertsTrainer:
    def __init__(self, options: Namespace, rank: int) -> None:
        self.options, self.rank, self.fault = options, rank, options.fault
        recipe = RECIPES[options.model]
        model = initialise(Experts(), generator(options.seed, 2000))
        model.noise_streams = self.noise_streams()  # only now, since building a layer draws from the global generator
        self.model = self.wrapped = model.to(options.device)
        if options.ranks > 1:
            self.wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), recipe.rate, weight_decay=recipe.weight_decay)
        self.scaler = make_scaler(options)
        self.samples = samples(options.seed)
        self.batches = self.epochs()

    def noise_streams(self) -> list[torch.Generator]:
        first = NOISE_STREAMS * self.options.seed
        if self.options.ranks == 1:
            return [torch.Generator().manual_seed(first + stream) for stream in range(NOISE_STREAMS)]
        return [torch.manual_seed(first if self.fault == "one_seed_for_all_ranks" else first + self.rank)]

    def epochs(self) -> Iterator[list[Tensor]]:
        options = self.options
        sampler = DistributedSampler(self.samples, options.ranks, self.rank, seed=options.seed)
        # Without a generator of its own, the loader would take a draw from the noise at every epoch.
        loader = DataLoader(self.samples, BATCH // options.ranks, sampler=sampler, generator=generator(options.seed, 1))
        for epoch in itertools.count():
            if self.fault != "set_epoch_forgotten":
                sampler.set_epoch(epoch)
            yield from loader

    def autocast(self) -> torch.autocast:
        enabled = self.options.precision != "fp32"
        return torch.autocast(self.options.device, DTYPES[self.options.precision] if enabled else None, enabled)

    def step(self) -> tuple[float, bool]:
        inputs, targets = (part.to(self.options.device) for part in next(self.batches))
        scale = self.scaler.get_scale()
        if self.options.inject_side_loss:
            self.model.injected_at = scale
        self.optimizer.zero_grad()
        with self.autocast():
            outputs, side_loss = self.wrapped(inputs)
        if self.fault == "side_loss_detached":
            side_loss = side_loss.detach()
        loss = F.mse_loss(outputs, targets) + side_loss
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item(), self.scaler.get_scale() < scale

    @torch.no_grad()
    def evaluate(self) -> float:
        inputs, targets = (part.to(self.options.device) for part in self.samples.tensors)
        self.model.eval()
        with self.autocast():
            outputs, _ = self.model(inputs)
        self.model.train()
        return F.mse_loss(outputs, targets).item()
