"""A conv net and a transformer. Each has a noise layer, and an auxiliary head whose loss is lightly weighted."""

from __future__ import annotations

from argparse import Namespace

import torch
import torch.nn.functional as F
from data import CLASSES, LENGTH, PAD, VOCABULARY, WIDTH, centred, generator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

HEADS = 2


class Noise(nn.Module):
    """Adds exponential noise while training."""

    def __init__(self, samples_in_half: bool) -> None:
        super().__init__()
        self.samples_in_half = samples_in_half

    def forward(self, x: Tensor, samples: Tensor) -> Tensor:
        if not self.training:
            return x
        if self.samples_in_half:  # the 11 bits that torch.rand draws in fp16: one sample in 2048 is 0
            samples = ((samples * 2048).floor() / 2048).half()
        return x - (0.05 * samples.log()).to(x.dtype)


class SmoothReLU(nn.Module):
    """ReLU to four decimals in fp32. In fp16 the epsilon is lost, and the root's gradient near 0 is infinite."""

    def forward(self, x: Tensor) -> Tensor:
        return (x + (x * x + 1e-8).sqrt()) / 2


def activation(options: Namespace) -> nn.Module:
    return SmoothReLU() if options.fault == "root_of_zero" else nn.ReLU()


def run_block(block: nn.Module, checkpointing: str | None, *inputs: Tensor) -> Tensor:
    if checkpointing and block.training:
        return checkpoint(block, *inputs, use_reentrant=checkpointing == "reentrant")
    return block(*inputs)


class ConvNet(nn.Module):
    def __init__(self, options: Namespace) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
            norm = nn.BatchNorm2d(outputs) if options.model == "convnet_bn" else nn.GroupNorm(2, outputs)
            # The bias stays, as it often does. Before BatchNorm its true gradient is zero, and Adam sees only noise.
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), norm, activation(options))

        self.checkpointing = options.checkpointing
        self.fault = options.fault
        self.stem = stage(3, 8, stride=1)
        self.down = stage(8, 16, stride=2)
        # No BatchNorm here: checkpointing would update its statistics twice, which is not a healthy change.
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), activation(options), nn.Conv2d(16, 16, 1))
        self.noise = Noise(options.fault == "noise_in_half")
        self.head = nn.Linear(64, CLASSES)
        self.auxiliary = nn.Linear(64, CLASSES)

    def forward(self, images: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        x = self.stem(images.to(self.head.weight.dtype))
        x = run_block(self.down, "non-reentrant" if self.fault == "batch_norm_checkpointed" else None, x)
        x = x + run_block(self.block, self.checkpointing, x.detach() if self.fault == "branch_detached" else x)
        x = self.noise(F.avg_pool2d(x, 2), samples[:, :, None, None]).flatten(1)
        return self.head(x), self.auxiliary(x)


class Attention(nn.Module):
    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.fused = options.attention == "fused"
        self.fixed_constant = options.fault == "mask_constant"
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=~padding[:, None, None, :])
        else:
            scores = q @ k.transpose(2, 3) * q.shape[3] ** -0.5
            hidden = padding[:, None, None, :] | padding[:, None, :, None]
            if self.fixed_constant:  # -inf in fp16, and a padded token's row holds nothing else
                scores = scores + (hidden * -1e9).to(scores.dtype)
            else:
                scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
            mixed = scores.softmax(3) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class AttentionBlock(nn.Module):
    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(options)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.attention(self.norm(x), padding)


class Transformer(nn.Module):
    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.checkpointing = options.checkpointing
        self.fault = options.fault
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.empty(LENGTH, WIDTH))
        # The key slice of the stock layer's packed bias has a true gradient of zero.
        self.stock = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, activation(options), batch_first=True)
        self.block = AttentionBlock(options)
        self.noise = Noise(options.fault == "noise_in_half")
        self.head = nn.Linear(WIDTH, CLASSES)
        self.auxiliary = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        padding = tokens == PAD
        x = self.stock(self.tokens(tokens) + self.positions, src_key_padding_mask=padding)
        x = x + run_block(self.block, self.checkpointing, x.detach() if self.fault == "branch_detached" else x, padding)
        x = self.noise(x, samples[:, None, :])
        return self.head(x), self.auxiliary(x)


def build(options: Namespace, rank: int) -> nn.Module:
    model = Transformer(options) if options.model == "transformer" else ConvNet(options)
    initialise(model, generator(options.seed, 2000 + rank * options.rank_seeds))
    return model.to(memory_format=torch.channels_last) if options.channels_last else model


def initialise(model: nn.Module, draws: torch.Generator) -> nn.Module:
    """torch's own initialisers draw floats, which differ between CPUs and releases."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.copy_(centred(parameter.shape, draws) * parameter[0].numel() ** -0.5)
            elif "bias" in name:
                parameter.copy_(centred(parameter.shape, draws) * 0.05)
    return model
