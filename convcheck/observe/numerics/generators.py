"""Reads, compares and restores the state of torch's random number generators, on the CPU and on every GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from convcheck.observe.measure import digest

_rnn_dropouts = 0


def count_rnn_dropout() -> None:
    """Count a draw by a cuDNN RNN, whose own random state can be neither read nor restored."""
    global _rnn_dropouts
    _rnn_dropouts += 1


def has_rnn_dropout() -> bool:
    """Return whether a cuDNN RNN uses dropout. Restoring a GPU's generator would then change its later masks."""
    return _rnn_dropouts > 0


@dataclass(frozen=True, eq=False)
class RngState:
    """The state of the default generators at one moment."""

    cpu: torch.Tensor
    gpus: list[torch.Tensor]
    rnn_dropouts: int

    @classmethod
    def now(cls) -> RngState:
        # The model need not be on the current GPU. Reading another GPU's generator does not create a context there.
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return cls(torch.get_rng_state(), [torch.cuda.get_rng_state(at) for at in range(count)], _rnn_dropouts)

    def has_advanced(self) -> bool:
        """Return whether anything has drawn a random number since this state was read."""
        now = self.now()
        pairs = zip([self.cpu, *self.gpus], [now.cpu, *now.gpus], strict=False)
        return self.rnn_dropouts != now.rnn_dropouts or not all(torch.equal(*pair) for pair in pairs)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    before = RngState.now()
    try:
        yield
    finally:
        torch.set_rng_state(before.cpu)
        for at, state in enumerate(before.gpus):
            # Setting a GPU's generator, even to the state that it has, makes cuDNN reseed its RNN dropout.
            if not torch.equal(state, torch.cuda.get_rng_state(at)):
                torch.cuda.set_rng_state(state, at)


def digest_rng_state(generator: torch.Generator | None, device: torch.device) -> str | None:
    """Return a checksum of a generator's state. Unlike reading its draws, this does not wait for a GPU."""
    if device.type == "cpu":
        return digest([(generator or torch.default_generator).get_state()])
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    return digest([generator.get_state() if generator else torch.cuda.get_rng_state(device)])
