"""An MLP whose hidden layers emulate fp8 by hand, or through torchao. Each word switches on one option or fault."""

import sys

import torch
from torch import nn
from torch.nn import functional

on = sys.argv[1:].__contains__
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Rounding:
    def __init__(self, dtype, is_stale=False, is_unscaled=False):
        self.dtype, self.is_stale, self.is_unscaled, self.peaks = dtype, is_stale, is_unscaled, []

    def __call__(self, x):
        x, largest = x.detach().float(), torch.finfo(self.dtype).max
        self.peaks.append(x.abs().max())
        peak = (
            self.peaks[0] if self.is_stale else max(self.peaks[-5:-1] or self.peaks) if on("delayed") else x.abs().max()
        )
        scale = 1.0 if self.is_unscaled else largest / peak
        return (x * scale).clamp(-largest, largest).to(self.dtype).float() / scale  # the cast


class Emulated(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.inputs, self.weights = Rounding(E4M3, is_stale=on("stale")), Rounding(E4M3)
        self.gradients = Rounding(E5M2, is_unscaled=on("unscaled"))

    def forward(self, x):
        weight = self.weight + (self.weights(self.weight) - self.weight).detach()
        y = functional.linear(x + (self.inputs(x) - x).detach(), weight, self.bias)
        y.register_hook(lambda gradient: self.gradients(gradient).to(gradient.dtype))
        return y


torch.manual_seed(0)
hidden = Emulated if on("emulated") else nn.Linear
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), hidden(64, 64), nn.GELU(), hidden(64, 64), nn.Linear(64, 8))
if on("torchao"):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=not on("scaled_mm"))
    convert_to_float8_training(model, config=config, module_filter_fn=lambda module, name: name in ("2", "4"))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(30):
    inputs = torch.randn(64, 16)
    with torch.autocast("cpu", torch.bfloat16, enabled=on("bf16")):
        loss = functional.cross_entropy(model(inputs), inputs[:, :8].argmax(1)) / 64
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
