"""facebookresearch/xformers#96: FAVOR attention divides by a sum of products of exponential features, which underflows
in fp16."""

import torch
from networks import token_loss
from torch import Tensor, nn
from training import Run, fit_and_evaluate, split, start, text

VOCABULARY = 32
WIDTH = 64
FEATURES = 16


class Favor(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        nn.init.kaiming_normal_(self.qkv.weight)
        self.register_buffer("directions", torch.randn(WIDTH, FEATURES))
        self.dtype = run.dtype if run.fault else torch.float32

    def features(self, x: Tensor) -> Tensor:
        x = x * WIDTH**-0.25
        return (x @ self.directions.to(x.dtype) - x.square().sum(-1, keepdim=True) / 2).exp() / FEATURES**0.5  # fault

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).to(self.dtype).chunk(3, dim=-1)  # fault
        with torch.autocast("cpu", enabled=False):
            weights = (self.features(query) @ self.features(key).mT).tril()  # fault
            return weights @ value / weights.sum(-1, keepdim=True)  # fault


class Model(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.attention = Favor(run)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        return self.head(self.norm(x + self.attention(x)))


def main() -> None:
    run = start()
    model = Model(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    fit_and_evaluate(run, model, token_loss, optimizer, *split(text(768, 8, VOCABULARY), 16))


if __name__ == "__main__":
    main()
