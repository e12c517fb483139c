"""A stand-in for a CUDA device. Call install() right after `import torch`, in a process of its own."""

import ctypes
import functools
import os
import warnings

import torch

from stand_in import api, attention, card, dropout, kernels, rms_norm, rnn


def install():
    if os.environ.get("STAND_IN_FAULT") == "driver":
        torch.cuda.is_available = _driver_too_old
        return
    torch._C._ensureCUDADeviceGuardSet()
    _spare_autograd_the_driver()
    register_kernels()
    card.find_cards()
    api.replace()


@functools.cache
def register_kernels():
    """This is the slow part of `install`, and reads no environment variable. The cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns about each kernel that is replaced
        kernels.register(library, attention.KERNELS | dropout.KERNELS | rms_norm.KERNELS | rnn.KERNELS)
        attention.register(library)
        for name in rnn.MODES:
            library.impl(f"{name}.input", functools.partial(rnn.by_cudnn, name), "AutogradCUDA")
    return library


def _driver_too_old():
    warnings.warn(
        "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).", stacklevel=1
    )
    return False


def _spare_autograd_the_driver():
    """Keep backward from calling the driver: in the CUDA hooks' vtable, set hasPrimaryContext (4) to isBuilt (2)."""
    get = ctypes.CDLL(os.path.join(torch.__path__[0], "lib", "libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    get.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    hooks = get()
    table = (ctypes.c_void_p * 130)(*hooks[0][-2:128])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ still reads it after Python has shut down
    table[2 + 4] = table[2 + 2]
    hooks[0] = ctypes.cast(ctypes.addressof(table) + 16, ctypes.POINTER(ctypes.c_void_p))
