"""The table of the number formats that convcheck knows."""

from __future__ import annotations

from dataclasses import dataclass

FP16_MAX = 65504.0
"""The largest finite fp16 number."""


@dataclass(frozen=True)
class Format:
    name: str
    dtype: str
    """The name in torch and in traces. A variant such as float8_e5m2 uses the row whose `dtype` is its prefix."""
    mantissa_bits: int
    band: str | None = None
    """The format whose twins give the bands for a case in this one. None if a case cannot declare this format."""
    spellings: tuple[str, ...] = ()
    is_half: bool = False
    largest: float | None = None
    """The largest finite value. It is given only if the range is so narrow that gradients need a loss scale."""
    gpu_major: int = 0
    """The lowest major compute capability that supports the format."""
    on_cpu: bool = True
    within: str | None = None
    """If only some matmuls use this format, the format of the others. Such a case gets twins of its own."""

    @property
    def roundoff(self) -> float:
        """Half the gap between neighbouring numbers, relative to their size."""
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def needs_scale(self) -> bool:
        return self.largest is not None


# The most precise format comes first. fp32 uses fp16's bands, because two CPUs differ by more than fp32's roundoff.
_TABLE = (
    Format("fp64", "float64", 52),
    Format("fp32", "float32", 23, band="fp16", spellings=("float32", "float")),
    Format("tf32", "tf32", 10, band="fp16", gpu_major=8, on_cpu=False),
    Format("fp16", "float16", 10, band="fp16", spellings=("float16", "half"), is_half=True, largest=FP16_MAX),
    Format("bf16", "bfloat16", 7, band="bf16", spellings=("bfloat16",), is_half=True, gpu_major=8),
    Format("fp8", "float8", 3, band="bf16", spellings=("float8",), gpu_major=8, within="bf16"),
    Format("fp4", "float4", 1),
)
FORMATS = {each.name: each for each in _TABLE}
PRECISIONS = tuple(each.name for each in _TABLE if each.band)
"""The formats that a case can declare."""
TWIN_FORMATS = tuple(dict.fromkeys(each.band for each in _TABLE if each.band))
HALF_DTYPES = tuple(each.dtype for each in _TABLE if each.is_half)
SCALED = {each.dtype: each for each in _TABLE if each.needs_scale}
FP8_MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e4m3fnuz": 3, "float8_e5m2": 2, "float8_e5m2fnuz": 2}
FP32_TWIN_BITS = 18
"""A twin of the format fp32 keeps this mantissa. Its error then exceeds that of fp32's sums in any order."""
MIN_LOSS_SCALE = 8
"""A smaller factor is not taken for a loss scale. It may be a loss weight, or the normal variation of a gradient."""
MIN_TRAINING_SHARE = 1 / 4
"""This share of the steps must remain after the initial skips, during which a dynamic loss scale settles."""
COLLAPSED_SCALE = 1.0
"""A dynamic loss scale may fall a long way in a healthy run, but it has no reason to fall below this."""
MAX_LOSS_GAP = 0.02
"""The default limit on how much a format may raise the loss, as a share of the fp32 loss.

In the tuning half of benchmarks/format_cost, no harmless program had a gap above 0.15%, and each harmed one had a floor
of at least 3%.
"""


def name_of(dtype: str) -> str:
    """Return the short name of a dtype. One that is not in the table, such as int8, keeps its name."""
    names = {each.dtype: each.name for each in _TABLE}
    return names.get(dtype) or names.get(dtype.partition("_")[0], dtype)


def main_format(precision: str) -> Format:
    """Return the format that most of a run in this precision uses: bf16 for fp8, and otherwise the precision's own."""
    return FORMATS[FORMATS[precision].within or precision]


def band_format(precision: str, reference: str = "fp32") -> str:
    """Return the format of the twins that judge a case. The less precise of the case and its reference decides."""
    band = FORMATS[max(precision, reference, key=list(FORMATS).index)].band
    assert band is not None  # suite validation accepts no other precision
    return band


def coarser_than(precision: str) -> list[str]:
    """List the less precise formats, starting with the most precise of them."""
    names = list(FORMATS)
    return names[names.index(precision) + 1 :]
