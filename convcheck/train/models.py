"""The recipe's model: a small conv net, a small transformer, a torchvision classifier, or the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torchvision
from torch import nn
from torch.nn import functional

from convcheck.suite.schema import Recipe
from convcheck.suite.values import suggestion
from convcheck.train import draws
from convcheck.train.factories import RecipeError, load_factory

PADDING = 0


def build(recipe: Recipe, classes: int | None, seed: int) -> nn.Module:
    """Build the model on the CPU, with starting weights and dropout masks that are the same on every machine."""
    constructor = _find_constructor(recipe, classes)
    if ":" not in recipe.model:
        # Deterministic mode fills new tensors with NaN, in case they are read. The built-in models read none.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    with draws.portable_weights(seed):
        try:
            model = constructor(**recipe.model_args)
        except TypeError as error:
            raise RecipeError(f"`model: {recipe.model}` cannot be built with {recipe.model_args}: {error}.") from None
    if not isinstance(model, nn.Module):
        raise RecipeError(f"`model: {recipe.model}` returned a {type(model).__name__}, not a torch.nn.Module.")
    if recipe.residual_gain is not None:
        _set_residual_gain(model, recipe.residual_gain)
    draws.make_dropout_portable(model)
    return model


def _find_constructor(recipe: Recipe, classes: int | None) -> Callable[..., object]:
    if ":" in recipe.model:
        return load_factory(recipe.model)
    if classes is None:
        raise RecipeError("with a data factory and a built-in model, the recipe needs `classes:`.")
    if recipe.model == "convnet":
        return functools.partial(ConvNet, classes)
    if recipe.model == "transformer":
        return functools.partial(Transformer, classes, recipe.sequence_length)
    names = torchvision.models.list_models(torchvision.models)
    if recipe.model not in names:
        hint = suggestion(recipe.model, [*names, "convnet", "transformer"])
        raise RecipeError(f"`model: {recipe.model}` is not convnet, transformer or a torchvision classifier.{hint}")
    sized = {"image_size": recipe.image_size} if recipe.model.startswith("vit_") else {}
    return functools.partial(torchvision.models.get_model, recipe.model, num_classes=classes, **sized)


def _set_residual_gain(model: nn.Module, gain: float) -> None:
    """Set the gain of each residual branch's last BatchNorm."""
    resnet = torchvision.models.resnet
    last = [x.bn3 for x in model.modules() if isinstance(x, resnet.Bottleneck)]
    last += [x.bn2 for x in model.modules() if isinstance(x, resnet.BasicBlock)]
    if not last:
        raise RecipeError("`residual_gain` needs a torchvision ResNet.")
    for norm in last:
        nn.init.constant_(norm.weight, gain)


class ConvNet(nn.Module):
    def __init__(self, num_classes: int, width: int = 16, norm: str = "batch", dropout: float = 0.0) -> None:
        super().__init__()
        if norm not in ("batch", "group", "none"):
            raise TypeError(f"norm must be batch, group or none, not {norm!r}")
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((3, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2)):
            layers.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=norm == "none"))
            if norm != "none":
                layers.append(nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(4, outputs))
            layers.append(nn.ReLU())
        self.features = nn.Sequential(*layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(4 * width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.dropout(self.features(images).mean((2, 3))))
        return logits


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, fused_attention: bool) -> None:
        super().__init__()
        self.heads, self.fused_attention = heads, fused_attention
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused_attention:
            mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=visible)
        else:
            scores = query @ key.transpose(-2, -1) * query.shape[-1] ** -0.5
            mixed = scores.masked_fill(~visible, float("-inf")).softmax(-1) @ value
        x = x + self.dropout(self.project(mixed.transpose(1, 2).flatten(2)))
        output: torch.Tensor = x + self.dropout(self.mlp(self.norm2(x)))
        return output


class Transformer(nn.Module):
    def __init__(
        self,
        num_classes: int,
        length: int,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        fused_attention: bool = True,
        tied: bool = True,
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(num_classes, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout, fused_attention) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        visible = (places[:, None] >= places) & (tokens != PADDING)[:, None, None, :]
        x = self.tokens(tokens) + self.positions(places)
        for block in self.blocks:
            x = block(x, visible)
        logits: torch.Tensor = self.head(self.norm(x))
        return logits
