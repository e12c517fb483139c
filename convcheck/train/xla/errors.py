"""The ways in which the XLA back end refuses."""


class XlaUnavailable(RuntimeError):
    """jax is not installed, or cannot run on the device."""


class NotLowered(RuntimeError):
    """A graph holds something that has no lowering.

    torch.compile wraps it: the caller sees BackendCompilerFailed, with this as its `inner_exception`.
    """
