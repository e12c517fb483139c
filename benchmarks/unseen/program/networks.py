"""Small models, and fp32 master weights for a model kept in half precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(inputs: int = 64, width: int = 64, outputs: int = 10) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Block(nn.Module):
    """A pre-norm transformer block with one causal head."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.projection(attended))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 32, depth: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def token_loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction=reduction)


class MasterWeights:
    """The tensors for the optimizer: an fp32 copy of each half-precision parameter, and each fp32 one itself."""

    def __init__(self, model: nn.Module) -> None:
        weights = list(model.parameters())
        self.tensors = [w if w.dtype == torch.float32 else nn.Parameter(w.detach().float()) for w in weights]
        self.copies = [(w, master) for w, master in zip(weights, self.tensors, strict=True) if w is not master]

    @torch.no_grad()
    def read_model(self) -> None:
        for weight, master in self.copies:
            master.copy_(weight)

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer) -> None:
        for weight, master in self.copies:
            master.grad = weight.grad.float()
        optimizer.step()
        for weight, master in self.copies:
            weight.copy_(master)
