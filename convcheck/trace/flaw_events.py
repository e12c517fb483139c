"""The events behind the lints (judge/checks/lints.py): faults that a run shows without being compared."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class Uncleared:
    """A backward pass added to gradients that were left over, and the optimizer then used the sum."""

    kind: Literal["uncleared"] = "uncleared"
    step: int
    tensors: list[str]
    left_by: Literal["last step", "other optimizer"]
    source: str | None = None
    """The line of that backward() call."""
    caller: str | None = None
    """The user's own line, if `source` is in a library."""


@dataclass(kw_only=True)
class DoubleSoftmax:
    """A loss that applies its own softmax or sigmoid was given probabilities."""

    kind: Literal["double-softmax"] = "double-softmax"
    step: int
    function: Literal["softmax", "sigmoid"]
    source: str | None = None
    """The line of the first softmax or sigmoid."""
    caller: str | None = None


@dataclass(kw_only=True)
class RepeatedShuffle:
    """A shuffle gave the same order twice, with training in between. It may not be the training data's shuffle."""

    kind: Literal["repeated-shuffle"] = "repeated-shuffle"
    step: int
    first_step: int
    """The step that followed the first shuffle. `step` followed the second."""
    size: int
    sampler: str | None = None
    """The Sampler's class, if both shuffles came from Samplers over the same dataset."""
    has_set_epoch: bool = False
    source: str | None = None
    caller: str | None = None


@dataclass(kw_only=True)
class Draw:
    """The random tensors of one distribution and one shape that one line drew during a step."""

    distribution: str
    shape: list[int]
    count: int
    state: str
    """A digest of the generator's state before the first of them."""
    in_dataset: bool = False
    is_input: bool = False
    """Whether the drawn tensor itself was passed to a module."""
    source: str | None = None
    caller: str | None = None


@dataclass(kw_only=True)
class Draws:
    """One rank's random draws during a step, other than those of dropout."""

    kind: Literal["draws"] = "draws"
    step: int
    draws: list[Draw]
    inputs: list[list[int]]
    """The shapes of the model's inputs."""


@dataclass(kw_only=True)
class Flaws:
    """In a baseline, the lints that the reference itself has."""

    kind: Literal["flaws"] = "flaws"
    causes: list[str]


FlawEvent = Uncleared | DoubleSoftmax | RepeatedShuffle | Draws | Flaws
