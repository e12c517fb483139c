"""A GRU that reads long streams a window at a time, and carries its state from step to step. It logs no metric."""

from __future__ import annotations

from argparse import Namespace

import torch
import torch.nn.functional as F
from adam import Adam
from data import HELD_OUT, VOCABULARY, WIDTH, generator, uniform
from models import initialise
from options import RECIPES
from precision import DTYPES, make_scaler
from torch import Tensor, nn

STREAMS, WINDOW = 8, 8
PROMPT = 1024
"""The tokens that come before each stream. The model sees their mean, and the stream's positions follow theirs."""
HELD_OUT_STREAMS = 8192


def streams(seed: int, stream: int, count: int, length: int) -> Tensor:
    """Each token follows from the one before it, or one time in four is drawn afresh."""
    successor = torch.randint(VOCABULARY, (VOCABULARY,), generator=generator(seed, 1000))
    draws = generator(seed, stream)
    tokens = torch.randint(VOCABULARY, (count, length), generator=draws)
    follows = uniform((count, length), draws) > 0.25
    for at in range(1, length):
        tokens[:, at] = torch.where(follows[:, at], successor[tokens[:, at - 1]], tokens[:, at])
    return tokens


class Recurrent(nn.Module):
    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.fault = options.fault
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.inlet = nn.Linear(WIDTH, WIDTH)
        self.summary = nn.Linear(WIDTH, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, prompt: Tensor, start: int, state: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.inlet(self.tokens(tokens))
        x = x + self.positions(x, start) + self.pooled(prompt)
        x, state = self.gru(x, state)
        return self.head(x), state

    def positions(self, x: Tensor, start: int) -> Tensor:
        dtype = x.dtype if self.fault == "angles_in_half" else torch.float32
        frequencies = 10_000 ** -torch.linspace(0, 1, WIDTH // 2, device=x.device)
        angles = torch.arange(start, start + x.shape[1], device=x.device).to(dtype)[:, None] * frequencies.to(dtype)
        return (torch.cat([angles.sin(), angles.cos()], 1) * WIDTH**-0.5).to(x.dtype)

    def pooled(self, prompt: Tensor) -> Tensor:
        """A scatter mean, as over the nodes of a graph. It adds one term at a time, in the dtype of the total."""
        features = self.summary(self.tokens(prompt)).relu()
        if self.fault != "sum_in_half":
            features = features.float()
        total = features.new_zeros(1, 1, WIDTH).index_add(1, torch.zeros_like(prompt), features[None])
        return (total / len(prompt)).to(self.head.weight.dtype)


class RecurrentTrainer:
    def __init__(self, options: Namespace, rank: int) -> None:
        self.options, self.rank, self.fault = options, rank, options.fault
        self.recipe = RECIPES[options.model]
        self.model = initialise(Recurrent(options), generator(options.seed, 2000)).to(options.device)
        if options.level == "O3":
            self.model.to(DTYPES[options.precision])
        self.optimizer = Adam(self.model.parameters(), self.recipe, options)
        self.scaler = make_scaler(options)

        text = streams(options.seed, 0, STREAMS, options.steps * WINDOW + 1)
        self.text = text.to(options.device)
        self.prompt = torch.randint(VOCABULARY, (PROMPT,), generator=generator(options.seed, 1)).to(options.device)
        self.position, self.state = 0, None

    def autocast(self) -> torch.autocast:
        options = self.options
        enabled = options.precision != "fp32" and options.level == "O1"
        return torch.autocast(options.device, DTYPES[options.precision] if enabled else None, enabled)

    def step(self) -> tuple[float, bool]:
        window, scale = self.text[:, self.position : self.position + WINDOW + 1], self.scaler.get_scale()
        self.optimizer.zero_grad()
        with self.autocast():
            logits, state = self.model(window[:, :-1], self.prompt, PROMPT + self.position, self.state)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), window[:, 1:].flatten())
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.position, self.state = self.position + WINDOW, state.detach()
        return loss.item(), self.scaler.get_scale() < scale

    @torch.no_grad()
    def evaluate(self) -> float:
        text = streams(self.options.seed, HELD_OUT, HELD_OUT_STREAMS, 5).to(self.options.device)
        self.model.eval()
        with self.autocast():
            logits, _ = self.model(text[:, :-1], self.prompt, PROMPT, None)
        self.model.train()
        if self.fault != "evaluation_sum_in_half":
            logits = logits.float()
        losses = -logits.log_softmax(2).gather(2, text[:, 1:, None])
        return losses.sum().item() / losses.numel()
