"""The recipe: what the built-in trainer trains, on which data, and how."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from convcheck.suite.values import (
    NOTHING,
    Amount,
    Arguments,
    Count,
    Name,
    Positive,
    Section,
    Share,
    Text,
    Whole,
    listed,
    one_of,
    switched_off,
)

OPTIMIZERS = ("sgd", "adam", "adamw")
DECAYS = ("none", "cosine", "linear", "step")
DATA = ("digits", "generated", "text", "folder")


def _name_or_factory(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) and ":" not in value else value


_OR_OFF = BeforeValidator(switched_off), WithJsonSchema({"type": ["number", "string", "boolean", "null"]})


class Recipe(Section):
    can_be_switched_off = ("residual_gain", "clip_norm")

    model: Annotated[Name, BeforeValidator(_name_or_factory)] = "convnet"
    """convnet, transformer, a torchvision classifier's name, or module:function."""
    model_args: Arguments = Field(default_factory=dict)
    """Keyword arguments for the model."""
    residual_gain: Annotated[Amount | None, *_OR_OFF] = None
    """Starting weight of the last BatchNorm in each block of a ResNet."""
    data: Annotated[Name, BeforeValidator(_name_or_factory)] | None = None
    """digits, generated, text, folder, or module:function. The default is text for the transformer, else digits."""
    data_args: Arguments = Field(default_factory=dict)
    """Keyword arguments for a data factory."""
    folder: Text | None = None
    """An ImageFolder, or a folder with train/ and val/."""
    image_size: Count = 32
    classes: Count | None = None
    """Outputs of the model. The default is the data's: 10 for images, 64 tokens for text."""
    samples: Count = 4096
    """Training samples in generated images and text."""
    sequence_length: Annotated[Count, Field(ge=4)] = 32
    batch_size: Count = 32
    """The global batch of one step."""
    micro_batch: Count | None = None
    """Samples in one forward. The default is the whole batch."""
    loss: Annotated[str, *one_of("cross_entropy", "mse")] = "cross_entropy"
    loss_weight: Positive = 1.0
    label_smoothing: Share = 0.0
    optimizer: Annotated[str, *one_of(*OPTIMIZERS)] = "sgd"
    lr: Amount | None = None
    """The peak learning rate. The default is 0.05 for SGD and 0.001 for Adam."""
    momentum: Share = 0.9
    betas: Annotated[tuple[Share, Share], BeforeValidator(listed), WithJsonSchema({"type": ["array", "string"]})] = (
        0.9,
        0.999,
    )
    eps: Amount = 1e-8
    weight_decay: Amount = 0.0
    warmup_steps: Annotated[Whole, Field(ge=0)] = 0
    decay: Annotated[str, *one_of(*DECAYS, constant="none", **dict.fromkeys(NOTHING, "none"))] = "none"
    clip_norm: Annotated[Positive | None, *_OR_OFF] = None
    eval_every: Annotated[Whole, Field(ge=0)] = 10
    """Steps between held-out evaluations; there is also one after the last step. 0 for none."""
    eval_samples: Count = 128
    seed: Annotated[Whole, Field(ge=0, le=2**32)] = 0

    def resolved(self) -> Recipe:
        """With every default that depends on another key filled in, so that spelling one out changes nothing."""
        data = self.data or ("folder" if self.folder else "text" if self.model == "transformer" else "digits")
        defaults = {
            "data": data,
            "classes": self.classes or {"digits": 10, "generated": 10, "text": 64}.get(data),
            "micro_batch": self.micro_batch or self.batch_size,
            "lr": (0.05 if self.optimizer == "sgd" else 1e-3) if self.lr is None else self.lr,
        }
        return self.model_copy(update=defaults)
