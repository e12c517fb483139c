"""Replaces the functions of torch.cuda that would call the driver."""

import contextlib
import types

import torch

from stand_in.attention import can_use_efficient
from stand_in.card import Host, card, cards, current, index, storage_on_device

_PROPERTIES = {"name": "stand-in", "major": 9, "minor": 0, "multi_processor_count": 132}


class Event:
    """It is complete only when it is asked a second time, as if the host were ahead of the device."""

    is_complete = False

    def query(self):
        was_complete, self.is_complete = self.is_complete, True
        return was_complete

    def synchronize(self):
        if not self.is_complete:
            Host.wait("Event.synchronize")


class CUDAGraph:
    def capture_begin(self, *args, **kwargs):
        Host.capturing = True

    def capture_end(self):
        Host.capturing = False

    def replay(self):
        """Do nothing, because the kernels already ran during capture."""


@contextlib.contextmanager
def _graph(graph, **options):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _set_device(device):
    current.index = index(device)


def _enter_device(block):
    block.prev_idx = index()
    if block.idx >= 0:
        _set_device(block.idx)


def _leave_device(block, *error):
    _set_device(block.prev_idx)


def _seed_all(seed):
    for each in cards:
        each.seed(seed)


def _properties(device=None):
    return types.SimpleNamespace(**_PROPERTIES, total_memory=card(device).memory)


def _memory_stats(device=None):
    own = card(device)
    return {"reserved_bytes.all.peak": own.peak, "reserved_bytes.all.current": own.used, "num_ooms": own.refused}


def _load_storage(storage, location):
    return storage_on_device(storage, torch.device("cuda", index(location))) if location.startswith("cuda") else None


def _copying_by_clone(deepcopy):
    def copy(tensor, memo):
        return (
            tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_cuda else deepcopy(tensor, memo)
        )

    return copy


def replace():
    seeding = {
        "get_rng_state": lambda device=None: card(device).generator.get_state(),
        "set_rng_state": lambda state, device=None: card(device).set_state(state),
        "manual_seed": lambda seed: card().seed(seed),
        "manual_seed_all": _seed_all,
    }
    vars(torch.cuda.random).update(seeding, device_count=lambda: len(cards))
    vars(torch.cuda).update(
        seeding,
        _initialized=True,
        is_available=lambda: bool(cards),
        device_count=lambda: len(cards),
        current_device=index,
        set_device=_set_device,
        get_device_properties=_properties,
        synchronize=lambda device=None: Host.wait("synchronize"),
        set_sync_debug_mode=lambda mode: setattr(Host, "sync_debug_mode", mode),
        is_current_stream_capturing=lambda: Host.capturing,
        current_stream=lambda device=None: types.SimpleNamespace(record_event=Event),
        CUDAGraph=CUDAGraph,
        graph=_graph,
        empty_cache=lambda: None,
        memory_stats=_memory_stats,
        mem_get_info=lambda device=None: (card(device).memory - card(device).used, card(device).memory),
        max_memory_allocated=lambda device=None: card(device).peak,
        max_memory_reserved=lambda device=None: card(device).peak,
        memory_allocated=lambda device=None: card(device).used,
    )
    torch.cuda.device.__enter__, torch.cuda.device.__exit__ = _enter_device, _leave_device
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.can_use_efficient_attention = can_use_efficient
    torch.distributed.is_nccl_available = lambda: False
    torch.Tensor.__deepcopy__ = _copying_by_clone(torch.Tensor.__deepcopy__)
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    torch.serialization.register_package(1, lambda storage: None, _load_storage)
