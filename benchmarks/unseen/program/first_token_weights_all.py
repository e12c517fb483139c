"""linkedin/Liger-Kernel#1298: a fused head and cross-entropy returns a loss for each token, but its backward reads the
incoming gradient as one number, so every token gets the first token's weight."""

from typing import Any

import torch
import torch.nn.functional as F
from networks import Block
from torch import Tensor, nn
from training import Batch, Run, evaluate, fit, split, start, text

VOCABULARY = 32
WIDTH = 32


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, fault: bool) -> Tensor:
        log_p = (hidden @ weight.T).float().log_softmax(-1)
        ctx.save_for_backward(hidden, weight, log_p.exp() - F.one_hot(targets, VOCABULARY))
        ctx.fault = fault
        return -log_p.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, error = ctx.saved_tensors
        factor = gradient[0] if ctx.fault else gradient[:, None]  # fault
        error = (factor * error).to(hidden.dtype)  # fault
        return error @ weight, error.T @ hidden, None, None


class FusedHead(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(VOCABULARY, WIDTH))
        self.run = run

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        dtype = self.run.dtype
        return FusedCrossEntropy.apply(hidden.to(dtype), self.weight.to(dtype), targets, self.run.fault)


class Model(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.block = Block(WIDTH, dropout=0.0)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = FusedHead(run)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.head(self.norm(self.block(self.embedding(tokens))).flatten(0, 1), targets.flatten())


def mixed_corpus(samples: int) -> Batch:
    """Every second document has random targets. The loss gives those a low weight."""
    tokens, targets = text(samples, 16, VOCABULARY)
    targets = targets.clone()
    targets[1::2] = torch.randint(VOCABULARY, targets[1::2].shape, generator=torch.Generator().manual_seed(2))
    return tokens, targets


def main() -> None:
    run = start()
    model = Model(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    data, held_out = split(mixed_corpus(768), 16)

    def weighted_loss(tokens: Tensor, targets: Tensor) -> Tensor:
        weights = torch.ones(tokens.shape)
        weights[1::2] = 0.1
        return (model(tokens, targets) * weights.flatten()).sum() / weights.sum()

    fit(run, optimizer, data, weighted_loss)
    evaluate(run, held_out, weighted_loss)


if __name__ == "__main__":
    main()
