"""Names the lasting tensors whose changes round away."""

from __future__ import annotations

import gc
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Literal

import torch

from convcheck.observe.listener import Update
from convcheck.observe.model import find_roots, join_names, named_modules
from convcheck.observe.recording.trained import unwrap_optimizer
from convcheck.observe.shadow.changes import Changes
from convcheck.observe.shadow.sites import Sites
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import dtype_name, is_plain
from convcheck.trace.shadow_events import LostChange

Role = Literal["weights", "state", "other"]
_UNKNOWN: tuple[None, Role] = None, "other"


def lost_changes(changes: Changes, sites: Sites, updates: list[Update]) -> Iterator[LostChange]:
    """`updates` has the last of each optimizer."""
    lasting = [entry for entry in changes.lasting() if any(account.lost for account in entry[2].values())]
    if not lasting:
        return
    names = {id(x.untyped_storage()): (name, role) for x, name, role in _known(updates) if is_plain(x)}
    for storage, dtype, accounts in lasting:
        name, role = names.get(id(storage), _UNKNOWN)
        total = sum(account.exact for account in accounts.values())
        for site, account in accounts.items():
            if account.lost:
                yield LostChange(
                    step=max(min(account.steps) - (site.place.phase in ("after the step", "evaluation")), 1),
                    tensor=name,
                    role=role,
                    dtype=dtype_name(dtype),
                    place=sites.named(site),
                    lost=math.sqrt(account.lost / account.exact),
                    share=math.sqrt(account.exact / total),
                )


def _known(updates: list[Update]) -> Iterator[tuple[Any, str, Role]]:
    """Of two names for one tensor, the later is the better."""
    for table in (x for x in gc.get_objects() if type(x) in (dict, OrderedDict)):  # a state_dict, or a module's globals
        for key, value in list(table.items()):
            if type(value) is torch.Tensor and isinstance(key, str):
                yield value, key, "other"
    for root in find_roots():
        for path, module in named_modules(root):
            for key, tensor in (vars(module) | module._buffers | module._parameters).items():
                yield tensor, join_names(path, key), "other"
    for update in updates:
        for name, entry in update.trained.items():
            yield local_tensor(entry.held), name, "weights"
            for key, tensor in unwrap_optimizer(update.optimizer).state.get(entry.held, {}).items():
                yield local_tensor(tensor), f"{key} of {name}", "state"
