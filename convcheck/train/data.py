"""The recipe's data. A sample depends only on its index, and a batch only on its step."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import Subset, default_collate
from torchvision import datasets, transforms

from convcheck.suite.schema import Recipe
from convcheck.train import draws
from convcheck.train.factories import RecipeError, load_factory
from convcheck.train.models import PADDING

IGNORED = -100
Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Samples:
    size: int
    get: Callable[[int], Any]
    slow: bool = False
    """Whether loading a sample takes long enough to be worth threads."""

    def batch(self, indices: list[int]) -> Batch:
        if self.slow:
            with ThreadPoolExecutor() as pool:
                items = list(pool.map(self.get, indices))
        else:
            items = [self.get(index) for index in indices]
        if not isinstance(items[0], (tuple, list)) or len(items[0]) != 2:
            raise RecipeError("each sample of the data must be a pair: (input, target).")
        inputs, targets = default_collate(items)
        return inputs, targets


@dataclass(frozen=True)
class Data:
    train: Samples
    held_out: Samples | None
    classes: int | None


def build(recipe: Recipe) -> Data:
    builders = {"digits": _digits, "generated": _generated, "text": _text, "folder": _folder}
    data = builders.get(str(recipe.data), _factory)(recipe)
    if not data.train.size:
        raise RecipeError(f"`data: {recipe.data}` has no training samples.")
    return data


@functools.lru_cache(maxsize=2)
def _shuffled_epoch(size: int, seed: int, epoch: int) -> list[int]:
    return draws.permutation(size, draws.generator(seed, "order", epoch)).tolist()


def indices_at(position: int, count: int, size: int, seed: int) -> list[int]:
    """Return `count` sample indices, starting at `position` in an endless sequence of shuffled epochs."""
    return [_shuffled_epoch(size, seed, at // size)[at % size] for at in range(position, position + count)]


def _upscale(image: npt.NDArray[np.float32], size: int) -> torch.Tensor:
    """Repeat pixels, which rounds nothing. numpy does it, because the shadow step slows every torch operator down."""
    nearest = np.arange(size) * image.shape[-1] // size
    return torch.from_numpy(image.take(nearest, axis=1).take(nearest, axis=2))


def _digits(recipe: Recipe) -> Data:
    """Load the UCI handwritten digits (E. Alpaydin and C. Kaynak, 1998, CC BY 4.0), as scikit-learn ships them."""
    # Importing scikit-learn takes longer than training a small case, so read its data file directly if possible.
    spec = importlib.util.find_spec("sklearn")
    file = Path(spec.origin if spec and spec.origin else "").parent / "datasets" / "data" / "digits.csv.gz"
    if file.exists():
        table = np.loadtxt(file, delimiter=",")
    else:
        from sklearn.datasets import load_digits

        table = np.column_stack(load_digits(return_X_y=True))
    images = ((table[:, :64] - 4.9) / 6.0).astype(np.float32).reshape(-1, 1, 8, 8).repeat(3, axis=1)
    labels = table[:, 64].astype(int).tolist()

    def part(rows: list[int]) -> Samples:
        return Samples(len(rows), lambda at: (_upscale(images[rows[at]], recipe.image_size), labels[rows[at]]))

    order = draws.permutation(len(images), draws.generator("digits")).tolist()
    return Data(part(order[297:]), part(order[:297]), recipe.classes)


def _synthetic(recipe: Recipe, sample: Callable[[torch.Generator], Any]) -> Data:
    def part(name: str, size: int) -> Samples:
        return Samples(size, lambda at: sample(draws.generator(name, at)), slow=recipe.image_size > 64)

    return Data(part("train", recipe.samples), part("held out", recipe.eval_samples), recipe.classes)


def _generated(recipe: Recipe) -> Data:
    """Generate random images. Each class is a coarse pattern of its own, with noise added."""

    def sample(source: torch.Generator) -> tuple[torch.Tensor, int]:
        label = int(draws.integers(recipe.classes or 1, (), source))
        pattern = _upscale(draws.normal((3, 4, 4), draws.generator("class", label)).numpy(), recipe.image_size)
        return pattern + 0.5 * draws.normal(pattern.shape, source), label

    return _synthetic(recipe, sample)


def _text(recipe: Recipe) -> Data:
    """Generate sentences of unequal length from a Markov chain, in which each token has three successors."""
    tokens, longest = (recipe.classes or 2) - 1, recipe.sequence_length
    successors = (draws.integers(tokens, (tokens + 1, 3), draws.generator("grammar")) + 1).tolist()

    def sample(source: torch.Generator) -> Batch:
        length = longest - int(draws.integers(longest * 3 // 4, (), source))
        sentence = [int(draws.integers(tokens, (), source)) + 1]
        for choice in draws.integers(3, (length,), source).tolist():
            sentence.append(successors[sentence[-1]][choice])
        spare = longest - length
        return torch.tensor(sentence[:-1] + [PADDING] * spare), torch.tensor(sentence[1:] + [IGNORED] * spare)

    return _synthetic(recipe, sample)


def _folder(recipe: Recipe) -> Data:
    root = Path(os.path.expanduser(str(recipe.folder)))
    prepare = transforms.Compose(
        [
            transforms.Resize(recipe.image_size * 8 // 7),
            transforms.CenterCrop(recipe.image_size),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    try:
        train = datasets.ImageFolder(root / "train" if (root / "train").is_dir() else root, prepare)
        held_out = (
            datasets.ImageFolder(root / "val", prepare) if train.root != root and (root / "val").is_dir() else None
        )
    except OSError as error:
        raise RecipeError(
            f"`folder: {recipe.folder}` is not a folder with a sub-folder of images for each class: {error}"
        ) from None
    classes = recipe.classes or len(train.classes)
    if classes < len(train.classes):
        raise RecipeError(f"`classes: {classes}` is too few: {root} has {len(train.classes)}.")
    if held_out is None:
        rows = range(len(train))
        train, held_out = Subset(train, [at for at in rows if at % 10 != 9]), Subset(train, rows[9::10])
    return Data(_samples(train, slow=True), _samples(held_out, slow=True), classes)


def _factory(recipe: Recipe) -> Data:
    made = load_factory(str(recipe.data))(**recipe.data_args)
    train, held_out = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if isinstance(train, torch.Tensor) or not (hasattr(train, "__len__") and hasattr(train, "__getitem__")):
        raise RecipeError(f"`data: {recipe.data}` must return a map-style dataset, or a pair: (training, held-out).")
    return Data(_samples(train), None if held_out is None else _samples(held_out), recipe.classes)


def _samples(dataset: Any, slow: bool = False) -> Samples:
    return Samples(len(dataset), dataset.__getitem__, slow)
