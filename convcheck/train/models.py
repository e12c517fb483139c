"""Builds the recipe's model, on the CPU and with portable weights."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torchvision
from torch import nn

from convcheck.suite.schema import Recipe
from convcheck.suite.values import suggestion
from convcheck.train import draws, factories
from convcheck.train.factories import RecipeError
from convcheck.train.networks import ConvNet, Transformer


def build(recipe: Recipe, classes: int | None, seed: int) -> nn.Module:
    constructor = _constructor(recipe, classes)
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


def _constructor(recipe: Recipe, classes: int | None) -> Callable[..., object]:
    if ":" in recipe.model:
        return factories.find(recipe.model)
    if classes is None:
        raise RecipeError("with a data factory and a built-in model, the recipe needs `classes:`.")
    if recipe.model == "convnet":
        return functools.partial(ConvNet, classes)
    if recipe.model == "transformer":
        return functools.partial(Transformer, classes, recipe.sequence_length)
    names = torchvision.models.list_models(torchvision.models)
    if recipe.model not in names:
        hint = suggestion(recipe.model, [*names, "convnet", "transformer"])
        raise RecipeError(f"`model: {recipe.model}` is no torchvision classifier, convnet or transformer.{hint}")
    sized = {"image_size": recipe.image_size} if recipe.model.startswith("vit_") else {}
    return functools.partial(torchvision.models.get_model, recipe.model, num_classes=classes, **sized)


def _set_residual_gain(model: nn.Module, gain: float) -> None:
    resnet = torchvision.models.resnet
    last = [x.bn3 for x in model.modules() if isinstance(x, resnet.Bottleneck)]
    last += [x.bn2 for x in model.modules() if isinstance(x, resnet.BasicBlock)]
    if not last:
        raise RecipeError("`residual_gain` needs a torchvision ResNet.")
    for norm in last:
        nn.init.constant_(norm.weight, gain)
