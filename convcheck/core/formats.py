"""The number formats that convcheck knows. All else asks this table."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    dtype: str
    """What torch calls it, and a trace with it. A variant with no row of its own begins so."""
    mantissa_bits: int
    band: str | None = None
    """The format whose twins judge a case in this one. None where a case cannot declare it."""
    spellings: tuple[str, ...] = ()
    is_half: bool = False
    largest: float | None = None
    """Given where the range is so narrow that gradients need a loss scale."""
    gpu_major: int = 0
    """The compute capability from which GPUs have it."""
    on_cpu: bool = True
    within: str | None = None
    """For a format that only some matmuls use, that of the rest. Its cases have twins of their own."""

    @property
    def roundoff(self) -> float:
        """Half the gap between neighbouring numbers, relative to their size."""
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def needs_scale(self) -> bool:
        return self.largest is not None


# The finest first. Twins of fp32's own size would be narrower than the differences between two CPUs.
_TABLE = (
    Format("fp64", "float64", 52),
    Format("fp32", "float32", 23, band="fp16", spellings=("float32", "float")),
    Format("tf32", "tf32", 10, band="fp16", gpu_major=8, on_cpu=False),
    Format("fp16", "float16", 10, band="fp16", spellings=("float16", "half"), is_half=True, largest=65504.0),
    Format("bf16", "bfloat16", 7, band="bf16", spellings=("bfloat16",), is_half=True, gpu_major=8),
    Format("fp8", "float8", 3, band="bf16", spellings=("float8",), gpu_major=8, within="bf16"),
    Format("fp4", "float4", 1),
)
FORMATS = {each.name: each for each in _TABLE}
PRECISIONS = tuple(each.name for each in _TABLE if each.band)
"""Those that a case can declare."""
TWIN_FORMATS = tuple(dict.fromkeys(each.band for each in _TABLE if each.band))
HALF_DTYPES = tuple(each.dtype for each in _TABLE if each.is_half)
SCALED = {each.dtype: each for each in _TABLE if each.needs_scale}
FP8_MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e4m3fnuz": 3, "float8_e5m2": 2, "float8_e5m2fnuz": 2}
MAX_LOSS_GAP = 0.02
"""The share of the loss that a format may cost by default. docs/shadow-step.md says how it was chosen."""


def name_of(dtype: str) -> str:
    """A dtype that is none of these, such as int8, keeps its own."""
    names = {each.dtype: each.name for each in _TABLE}
    return names.get(dtype) or names.get(dtype.partition("_")[0], dtype)


def band_format(precision: str) -> str:
    band = FORMATS[precision].band
    assert band is not None  # the suite reader accepts no other precision
    return band


def coarser_than(precision: str) -> list[str]:
    """The finest of them first."""
    names = list(FORMATS)
    return names[names.index(precision) + 1 :]
