"""A small classifier with one attention layer. The manual's tutorial and how-tos check this script."""

import argparse

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--bf16", action="store_true", help="train under bf16 autocast")
parser.add_argument("--attention", choices=("plain", "fused", "buggy"), default="plain")
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--save", help="the checkpoint to write at the end")
parser.add_argument("--resume", help="the checkpoint to start from")
args = parser.parse_args()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 3 * 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        if args.attention == "plain":
            mixed = (q @ k.mT / 16**0.5).softmax(dim=-1) @ v
        elif args.attention == "fused":
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:  # the kernel scales the queries too, so they are scaled twice
            mixed = functional.scaled_dot_product_attention(q / 16**0.5, k, v)
        return self.head(mixed.mean(dim=1))


torch.manual_seed(args.seed)
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
if args.resume:
    checkpoint = torch.load(args.resume)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])

for step in range(1, 501):
    x = torch.randn(128, 6, 8)
    labels = (x[..., :4].mean(dim=1) + 0.1 * torch.randn(128, 4)).argmax(dim=1)
    with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
        loss = functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

if args.save:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, args.save)
