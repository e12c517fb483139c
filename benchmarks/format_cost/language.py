"""Made-up text, and the small transformer that the language models share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import constants, mlp

VOCABULARY, LENGTH, WIDTH = 32, 12, 32
_SUCCESSORS = constants(VOCABULARY, VOCABULARY).argsort(1)


def text(size: int = 16) -> tuple[Tensor, Tensor]:
    """Return inputs and targets. Each token is a likely successor of the token two places before it."""
    tokens = torch.randint(VOCABULARY, (size, LENGTH + 1))
    choices = torch.empty(size, LENGTH + 1).geometric_(0.6).long().clamp(max=VOCABULARY) - 1
    for at in range(2, LENGTH + 1):
        tokens[:, at] = _SUCCESSORS[tokens[:, at - 2], choices[:, at]]
    return tokens[:, :-1], tokens[:, 1:]


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.feed_forward = mlp(WIDTH, 2 * WIDTH, WIDTH, activation=nn.GELU)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position
        normed = self.norms[0](x)
        query, key, value = (layer(normed)[:, None] for layer in (self.query, self.key, self.value))
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]
        x = x + self.feed_forward(self.norms[1](x))
        return self.head(self.norms[2](x))
