import numpy as np
import pytest

from convcheck.core.formats import FORMATS, PRECISIONS, SCALED, TWIN_FORMATS, band_format, coarser_than, name_of


@pytest.mark.parametrize("name", ["fp64", "fp32", "fp16"])
def test_the_roundoff_is_half_of_numpys_epsilon(name):
    assert FORMATS[name].roundoff == np.finfo(FORMATS[name].dtype).eps / 2


def test_only_fp16_needs_a_loss_scale():
    assert {dtype: each.largest for dtype, each in SCALED.items()} == {"float16": np.finfo("float16").max}


def test_the_finest_format_comes_first():
    roundoffs = [each.roundoff for each in FORMATS.values()]
    assert roundoffs == sorted(roundoffs)
    assert coarser_than("tf32")[:3] == ["fp16", "bf16", "fp8"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_precision_is_judged_by_twins_that_round_no_finer(precision):
    assert band_format(precision) in TWIN_FORMATS
    assert FORMATS[band_format(precision)].roundoff >= FORMATS[FORMATS[precision].within or precision].roundoff


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("float16", "fp16"),
        ("bfloat16", "bf16"),
        ("float8_e4m3fn", "fp8"),
        ("float4_e2m1fn_x2", "fp4"),
        ("int8", "int8"),
    ],
)
def test_a_dtype_has_its_formats_name(dtype, name):
    assert name_of(dtype) == name
