"""The two optional calls into convcheck. The program also runs where convcheck is not installed."""

try:
    from convcheck import log, log_scale
except ImportError:

    def log(**metrics: float) -> None:
        pass

    def log_scale(scale: float, skipped: bool = False) -> None:
        pass


__all__ = ["log", "log_scale"]
