"""huggingface/transformers#38290: a model scales its queries itself, and after a move to a shared attention function
that function's default scale is applied as well."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import Batch, fit_and_evaluate, split, start

SYMBOLS = 8
WIDTH = 32


def lookups(samples: int) -> Batch:
    """Rows of key-value pairs, followed by one of the keys alone. The target is that key's value."""
    generator = torch.Generator().manual_seed(1)
    keys = torch.rand(samples, SYMBOLS, generator=generator).argsort(1)[:, :4]
    values = torch.randint(SYMBOLS, keys.shape, generator=generator)
    pairs = torch.stack([keys, SYMBOLS + values], dim=-1)
    question = torch.stack([keys[:, :1], torch.full((samples, 1), 2 * SYMBOLS)], dim=-1)
    guessed = torch.rand(samples, generator=generator) < 0.2
    answers = torch.where(guessed, torch.randint(SYMBOLS, (samples,), generator=generator), values[:, 0])
    return torch.cat([pairs, question], dim=1), answers


class Attention(nn.Module):
    def __init__(self, fault: bool) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.scale = None if fault else 1.0  # fault

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        query = query * WIDTH**-0.5  # fault
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale)  # fault


class Model(nn.Module):
    def __init__(self, fault: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2 * SYMBOLS + 1, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(fault)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.attention(self.norm(self.embedding(tokens).sum(2)))[:, -1])


def main() -> None:
    run = start()
    model = Model(run.fault)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    fit_and_evaluate(run, model, F.cross_entropy, optimizer, *split(lookups(3584), 64))


if __name__ == "__main__":
    main()
