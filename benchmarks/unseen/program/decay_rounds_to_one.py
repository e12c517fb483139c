"""fkodom/yet-another-retnet#24: retention hides the future by raising each head's decay to an infinite power. The
slowest decay rounds to 1 in bf16, so that head sees the tokens that it is to predict."""

import math

import torch
from networks import token_loss
from torch import Tensor, nn
from training import Run, evaluate, fit, split, start, text

VOCABULARY = 16
WIDTH = 32
HEADS = 2
LENGTH = 8


class Retention(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.dtype = run.dtype if run.fault else torch.float32

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], dtype=self.dtype)
        distance = position[:, None] - position
        decay = 1 - torch.linspace(math.log(1 / 32), math.log(1 / 512), HEADS).exp().to(self.dtype)  # fault
        mask = decay[:, None, None] ** distance.masked_fill(distance < 0, math.inf)  # fault
        return ((query @ key.mT * mask / key.shape[-1]) @ value).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.retention = Retention(run)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        return self.head(self.norm(x + self.retention(x)))


def main() -> None:
    run = start()
    model = Model(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data, held_out = split(text(1536, LENGTH, VOCABULARY, regularity=0.5), 32)

    def loss_in_generation(tokens: Tensor, targets: Tensor) -> Tensor:
        """Gives the model one prefix at a time, so that there is no future to see."""
        return token_loss(torch.stack([model(tokens[:, : at + 1])[:, at] for at in range(LENGTH)], dim=1), targets)

    fit(run, optimizer, data, lambda tokens, targets: token_loss(model(tokens), targets))
    evaluate(run, held_out, loss_in_generation)


if __name__ == "__main__":
    main()
