"""PriorLabs/TabPFN#1138: a block's input is passed in a list, to free it sooner. Reentrant checkpointing does not look
into lists, so the block and everything before it get no gradient."""

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from training import clusters, fit_and_evaluate, split, start

WIDTH = 32


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = mlp(WIDTH, 2 * WIDTH, WIDTH)

    def forward(self, state: Tensor | list[Tensor]) -> Tensor:
        x = state.pop() if isinstance(state, list) else state
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, fault: bool) -> None:
        super().__init__()
        self.encoder = nn.Linear(32, WIDTH)
        self.block = Residual()
        self.head = nn.Linear(WIDTH, 10)
        self.fault = fault

    def forward(self, rows: Tensor) -> Tensor:
        x = self.encoder(rows)
        x = checkpoint(self.block, [x] if self.fault else x, use_reentrant=True)  # fault
        return self.head(x)


def main() -> None:
    run = start()
    model = Model(run.fault)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    fit_and_evaluate(run, model, F.cross_entropy, optimizer, *split(clusters(3584), 64))


if __name__ == "__main__":
    main()
