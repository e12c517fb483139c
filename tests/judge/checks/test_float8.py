import pytest
from made_up import compared, evidence, healthy, summary, the_finding
from made_up_shadows import place

from convcheck.judge.checks import kernels
from convcheck.judge.checks.number_range import check_fp8_scales, fp8_modules
from convcheck.trace.events import Modules
from convcheck.trace.shadow_events import Fp8, Fp8Operand
from convcheck.trace.watch import Fp8Module

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def operand(phase="forward", module="head", **fields):
    usual = {"dtype": E4M3, "cast": place(7, "aten._to_copy"), "underflow": 0.0, "saturation": 0.0}
    return Fp8Operand(matmul=place(9, "aten.mm", phase, module), **usual | fields)


def at(steps, **fields):
    return check_fp8_scales(
        evidence(healthy("fp8").with_probes(*(Fp8(step=x, operands=[operand(**fields)]) for x in steps)))
    )


@pytest.mark.parametrize(("dtype", "rounding"), [(E4M3, 0.0269), (E5M2, 0.0538)])
def test_a_loss_counts_once_it_exceeds_the_formats_rounding(dtype, rounding):
    assert summary(at([4], dtype=dtype, saturation=0.99 * rounding)) == []
    assert summary(at([4], dtype=dtype, saturation=1.01 * rounding)) == [
        ("precision-loss", 4, "head", "silent suspect")
    ]


@pytest.mark.parametrize(
    ("steps", "lost", "severity"),
    [([4, 5, 6], 0.11, "failure"), ([4, 5, 7], 0.11, "suspect"), ([4, 5, 6], 0.09, "silent suspect")],
)
def test_only_a_gross_loss_that_lasts_fails_by_itself(steps, lost, severity):
    assert summary(at(steps, saturation=lost)) == [("precision-loss", 4, "head", severity)]


@pytest.mark.parametrize(
    ("phase", "how", "cause", "scale"),
    [
        ("backward", "underflow", "gradient-underflow", "too small"),
        ("backward", "saturation", "precision-loss", "too large"),
        ("forward", "underflow", "precision-loss", "too small"),
    ],
)
def test_the_finding_names_the_cast_and_the_way_in_which_its_scale_is_wrong(phase, how, cause, scale):
    finding = the_finding(at([1, 2, 3], phase=phase, **{how: 0.5}))
    assert (finding.cause, finding.source) == (cause, "train.py:7")
    assert scale in finding.remedy


def test_casts_that_were_not_seen_are_not_checked():
    assert summary(at([1], cast=None)) == [("scales of fp8 operands", "not checked")]


def test_a_module_that_multiplies_in_fp8_is_not_held_to_its_copy():
    modules = Modules(step=1, modules=[compared("head", output=0.5), compared("first", output=0.5)])
    run = healthy("fp8").with_probes(modules, Fp8(step=1, operands=[operand()]))
    assert summary(kernels.check_kernels(evidence(run))) == [
        ("kernel-mismatch in head", "not checked"),
        ("kernel-mismatch", 1, "first", "failure"),
    ]


def test_twins_round_each_module_by_the_coarsest_dtype_of_each_direction():
    operands = [operand("backward", dtype=E5M2), operand("backward"), operand(), operand(module="first")]
    assert fp8_modules([Fp8(step=1, operands=operands)]) == [
        Fp8Module("first", E4M3, None),
        Fp8Module("head", E4M3, E5M2),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "precision", "cause"),
    [
        ("emulated delayed", "fp8", None),
        ("torchao scaled_mm", "fp8", None),
        ("emulated stale", "fp8", "precision-loss"),
        ("emulated unscaled", "fp8", "gradient-underflow"),
        ("torchao", "bf16", "kernel-mismatch"),
        ("", "fp8", "precision-not-applied"),
    ],
)
def test_real_runs(lab, words, precision, cause):
    result = lab.judge(f"python float8.py bf16 {words}", "python float8.py", precision=precision)
    assert (result.cause, result.reason) == (cause, None)
    assert ("fp8" in result.ran_as) == bool(words)
