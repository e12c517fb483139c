"""NVIDIA/TransformerEngine#1190: under activation checkpointing the scale of an fp8 layer's gradient is never updated,
so it stays at 1, and small gradients round to zero."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from training import Run, fit_and_evaluate, regression, split, start

WIDTH = 32
BINS = 64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def scale_for(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.finfo(dtype).max / x.abs().max().float().clamp(min=1e-12)


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The codes are widened again, since a CPU cannot multiply them."""
    return (x.float() * scale).to(dtype).bfloat16()  # fault


class Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gradient_scale: Tensor, updates_scale: bool) -> Tensor:
        x_scale, weight_scale = scale_for(x, E4M3), scale_for(weight, E4M3)
        x, weight = to_fp8(x, x_scale, E4M3), to_fp8(weight, weight_scale, E4M3)
        ctx.save_for_backward(x, weight, x_scale, weight_scale)
        ctx.gradient_scale, ctx.updates_scale = gradient_scale, updates_scale
        return x @ weight.T / (x_scale * weight_scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, x_scale, weight_scale = ctx.saved_tensors
        scale = ctx.gradient_scale
        if ctx.updates_scale:
            scale.copy_(scale_for(gradient, E5M2))
        codes = to_fp8(gradient, scale, E5M2)  # fault
        return codes @ weight / (scale * weight_scale), (codes.T @ x).float() / (scale * x_scale), None, None


class Fp8Linear(nn.Linear):
    def __init__(self, run: Run) -> None:
        super().__init__(WIDTH, WIDTH, bias=False)
        self.run = run
        self.gradient_scale = torch.ones(())
        self.first_call = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.run.fp8:
            return super().forward(x)
        # A step's first call is to update the scale. Checkpointing makes that call without gradients.
        updates_scale = self.first_call
        if self.run.fault or torch.is_grad_enabled():  # fault
            self.first_call = False  # fault
        return Fp8Matmul.apply(x, self.weight, self.gradient_scale, updates_scale)


class Model(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.hidden = Fp8Linear(run)
        self.head = nn.Linear(WIDTH, BINS)

    def forward(self, x: Tensor) -> Tensor:
        self.hidden.first_call = True
        return self.head(F.gelu(checkpoint(self.hidden, self.stem(x), use_reentrant=True)))


def main() -> None:
    run = start()
    model = Model(run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # A mean over many small residuals makes gradients as small as a large batch of tokens does.
    fit_and_evaluate(
        run, model, F.mse_loss, optimizer, *split(regression(11_264, WIDTH, BINS, signal=0.1, noise=0.05), 256)
    )


if __name__ == "__main__":
    main()
