"""tenstorrent/tt-metal#53386: an embedding's backward adds token after token into a bf16 row, so the row of a
frequent token stops absorbing further terms."""

from collections.abc import Iterator
from typing import Any

import torch
from networks import mlp, token_loss
from torch import Tensor, nn
from training import STEPS, Batch, Run, fit, start

VOCABULARY = 35
WIDTH = 32


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor, sum_dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.sum_dtype = sum_dtype
        return table[tokens]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (tokens,) = ctx.saved_tensors
        rows = torch.zeros(VOCABULARY, WIDTH, dtype=ctx.sum_dtype)  # fault
        rows.index_put_((tokens,), gradient.to(ctx.sum_dtype), accumulate=True)  # fault
        return rows.to(gradient.dtype), None, None


class Embedding(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.dtype = run.dtype
        self.sum_dtype = run.dtype if run.fault else torch.float32

    def forward(self, tokens: Tensor) -> Tensor:
        return Lookup.apply(self.weight.to(self.dtype), tokens, self.sum_dtype)


def tagged_text() -> Iterator[Batch]:
    """Batches of 32 x 64 tokens, about half of them the commonest one. A fifth of the tags are noise."""
    generator = torch.Generator().manual_seed(1)
    frequency = torch.arange(1, VOCABULARY + 1) ** -1.7
    tag_of = torch.randperm(VOCABULARY, generator=generator)
    for _ in range(STEPS):
        tokens = torch.multinomial(frequency, 32 * 64, replacement=True, generator=generator).view(32, 64)
        noise = torch.randint(VOCABULARY, tokens.shape, generator=generator)
        yield tokens, torch.where(torch.rand(tokens.shape, generator=generator) < 0.8, tag_of[tokens], noise)


def main() -> None:
    run = start()
    model = nn.Sequential(Embedding(run), mlp(WIDTH, WIDTH, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    fit(run, optimizer, tagged_text(), lambda tokens, tags: token_loss(model(tokens), tags))


if __name__ == "__main__":
    main()
