"""The events of faults that are observed directly, so that the reference can have them too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class Uncleared:
    """An optimizer was given gradients to which backward had added, on top of ones that were not meant for the step."""

    kind: Literal["uncleared"] = "uncleared"
    step: int
    tensors: list[str]
    left_by: Literal["last step", "other optimizer"]
    source: str | None = None
    """The backward that added to them."""
    caller: str | None = None
    """The user's own line, where `source` is a library's."""


@dataclass(kw_only=True)
class DoubleSoftmax:
    kind: Literal["double-softmax"] = "double-softmax"
    step: int
    function: Literal["softmax", "sigmoid"]
    source: str | None = None
    """The first of the two."""
    caller: str | None = None


@dataclass(kw_only=True)
class RepeatedShuffle:
    """The same order was drawn twice, with training in between. It need not be that of the training data."""

    kind: Literal["repeated-shuffle"] = "repeated-shuffle"
    step: int
    first_step: int
    """The steps that followed the second draw and the first."""
    size: int
    sampler: str | None = None
    """Its class, if Samplers drew both from one and the same data set."""
    has_set_epoch: bool = False
    source: str | None = None
    caller: str | None = None


@dataclass(kw_only=True)
class Draw:
    """All that one line drew from one distribution, in one shape."""

    distribution: str
    shape: list[int]
    count: int
    state: str
    """A digest of the generator as the first draw found it."""
    in_dataset: bool = False
    is_input: bool = False
    """Whether a module was given the very tensor."""
    source: str | None = None
    caller: str | None = None


@dataclass(kw_only=True)
class Draws:
    """One rank's random draws for a step, dropout's aside."""

    kind: Literal["draws"] = "draws"
    step: int
    draws: list[Draw]
    inputs: list[list[int]]
    """The shapes that the model was given."""


@dataclass(kw_only=True)
class Flaws:
    """In a baseline, the causes that its reference has. A baseline without this event does not say."""

    kind: Literal["flaws"] = "flaws"
    causes: list[str]


FlawEvent = Uncleared | DoubleSoftmax | RepeatedShuffle | Draws | Flaws
