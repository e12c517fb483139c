"""The state of the imitated devices: visibility, random generators, memory, and synchronization with the host."""

import contextlib
import os
import threading
import warnings
import weakref

import torch


class Card:
    def __init__(self, is_last):
        self.has_kernels = os.environ.get("STAND_IN_FAULT") != "kernels" or not is_last
        self.memory = int(os.environ.get("STAND_IN_MEMORY", 2**36))
        self.generator = torch.Generator()
        self.reseed_rnn = True
        self.used = self.peak = self.refused = 0

    def allocate(self, storage):
        size = storage.nbytes()
        if self.used + size > self.memory:
            self.refused += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size).atexit = False

    def _free(self, size):
        self.used -= size

    # As in torch's CUDA generator, `seed` and `set_state` both make cuDNN's RNNs draw a new dropout state.
    def seed(self, seed):
        self.generator.manual_seed(seed ^ 1)  # a GPU draws other numbers than a CPU does
        self.reseed_rnn = True

    def set_state(self, state):
        self.generator.set_state(state)
        self.reseed_rnn = True


class Host:
    sync_debug_mode = "default"
    capturing = False
    launches = 0

    @classmethod
    def wait(cls, operator):
        if cls.capturing:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({operator})")
        if cls.sync_debug_mode == "warn":
            warnings.warn(f"called a synchronizing CUDA operation ({operator})", stacklevel=1)


cards = []
current = threading.local()


def find_cards():
    names = [str(at) for at in range(int(os.environ.get("STAND_IN_GPUS", "1")))]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(names)).split(",")
    cards[:] = [Card(is_last=name == names[-1]) for name in visible if name in names]


def index(device=None):
    at = device if device is None or isinstance(device, int) else torch.device(device).index
    at = getattr(current, "index", 0) if at is None else at
    if at >= len(cards):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return at


def card(device=None):
    return cards[index(device)]


@contextlib.contextmanager
def drawing_from(generator):
    saved = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def on_device(x, device):
    storage = storage_on_device(x.untyped_storage(), device)
    facts = {"size": x.shape, "stride": x.stride(), "dtype": x.dtype, "storage_offset": x.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata({**facts, "device": device}, storage)


def storage_on_device(host, device):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    card(device).allocate(storage)
    return storage


def on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not isinstance(x, torch.Tensor) or not x.is_cuda:
        return x
    empty = torch.empty(0, dtype=x.dtype, device="cpu")
    return empty.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())
