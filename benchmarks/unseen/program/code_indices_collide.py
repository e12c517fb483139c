"""lucidrains/vector-quantize-pytorch#114: a scalar quantiser adds its digits up to a code's index in bf16, which holds
integers only up to 256, so half of the 1,000 codes are never used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import Run, fit_and_evaluate, split, start

LEVELS = (8, 5, 5, 5)


class Quantiser(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.register_buffer("levels", torch.tensor(LEVELS))
        self.register_buffer("basis", torch.tensor((1, *LEVELS[:-1])).cumprod(0))
        self.dtype = run.dtype if run.fault else torch.float32

    def forward(self, latents: Tensor) -> Tensor:
        digits = ((latents + 1) / 2 * self.levels).floor().to(self.dtype)  # fault
        return (digits * self.basis).sum(-1).long()  # fault


class Decoder(nn.Module):
    """Learns to reconstruct a frame's latents from its token."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.quantiser = Quantiser(run)
        self.embedding = nn.Embedding(1024, 16)
        self.head = nn.Linear(16, len(LEVELS))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, latents: Tensor) -> Tensor:
        return self.head(self.embedding(self.quantiser(latents)))


def main() -> None:
    run = start()
    model = Decoder(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    latents = 2 * torch.rand(45_056, len(LEVELS), generator=torch.Generator().manual_seed(1)) - 1
    fit_and_evaluate(run, model, F.mse_loss, optimizer, *split((latents, latents), 1024))


if __name__ == "__main__":
    main()
