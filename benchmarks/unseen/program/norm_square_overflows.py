"""pytorch/pytorch#133085: RMS normalisation squares its input in fp16, so a token with an activation above 256 has an
infinite mean square, and comes out as zeros."""

import torch
from networks import mlp, token_loss
from torch import Tensor, nn
from training import Run, fit_and_evaluate, split, start, text

VOCABULARY = 32
WIDTH = 32
STREAM_SCALE = 90
"""Stands in for the residual stream of a deep model, which reaches the hundreds."""


class RootMeanSquareNorm(nn.Module):
    def __init__(self, fault: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.fault = fault

    def forward(self, x: Tensor) -> Tensor:
        wide = x if self.fault else x.float()  # fault
        mean_square = wide.pow(2).mean(-1, keepdim=True)  # fault
        return self.weight * (wide * torch.rsqrt(mean_square + 1e-6)).to(x.dtype)


class Model(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = RootMeanSquareNorm(run.fault)
        self.head = mlp(WIDTH, WIDTH, VOCABULARY)
        self.dtype = run.dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm((STREAM_SCALE * self.embedding(tokens)).to(self.dtype)))


def main() -> None:
    run = start()
    model = Model(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    fit_and_evaluate(run, model, token_loss, optimizer, *split(text(768, 16, VOCABULARY), 16))


if __name__ == "__main__":
    main()
