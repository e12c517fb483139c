"""A regression with no bug, which bf16 ruins: the targets are near 500, where bf16's numbers are 2 apart."""

import torch
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.head = nn.Linear(64, 1)
        nn.init.constant_(self.head.bias, 500.0)

    def forward(self, x):
        features = self.body(x)
        return self.head(features)


torch.manual_seed(0)
model = Regressor()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _ in range(1000):
    x = torch.randn(256, 8)
    target = 500 + x[:, :1].sin() + 0.5 * x[:, 1:2]
    with torch.autocast("cpu", torch.bfloat16):
        prediction = model(x)
    loss = nn.functional.mse_loss(prediction.float(), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.4f}")
