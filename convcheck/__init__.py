"""Does mixed-precision PyTorch training still converge as fp32 does? If not, where and why."""

from convcheck.trace.calls import log, log_scale

__version__ = "0.1.0"
__all__ = ["__version__", "log", "log_scale"]
