import pytest
from made_up import compared, evidence, healthy, summary, the_finding
from made_up_shadows import place

from convcheck.judge.checks import kernels
from convcheck.judge.checks.number_range import check_fp8_scales, check_fp16_growth, fp8_modules
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case
from convcheck.trace.events import Modules
from convcheck.trace.run_plan import Fp8Module
from convcheck.trace.shadow_events import Fp8, Fp8Operand, Peak, Peaks, Place

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def operand(phase="forward", module="head", **fields):
    usual = {"dtype": E4M3, "cast": place(7, "aten._to_copy"), "underflow": 0.0, "saturation": 0.0}
    return Fp8Operand(matmul=place(9, "aten.mm", phase, module), **usual | fields)


def check_fp8_at(steps, **fields):
    return check_fp8_scales(
        evidence(healthy("fp8").with_probes(*(Fp8(step=x, operands=[operand(**fields)]) for x in steps)))
    )


@pytest.mark.parametrize(("dtype", "rounding"), [(E4M3, 0.0269), (E5M2, 0.0538)])
def test_a_loss_counts_once_it_exceeds_the_formats_rounding(dtype, rounding):
    assert summary(check_fp8_at([4], dtype=dtype, saturation=0.99 * rounding)) == []
    assert summary(check_fp8_at([4], dtype=dtype, saturation=1.01 * rounding)) == [
        ("precision-loss", 4, "head", "silent suspect")
    ]


@pytest.mark.parametrize(
    ("steps", "lost", "severity"),
    [([4, 5, 6], 0.11, "failure"), ([4, 5, 7], 0.11, "suspect"), ([4, 5, 6], 0.09, "silent suspect")],
)
def test_only_a_gross_loss_that_lasts_fails_by_itself(steps, lost, severity):
    assert summary(check_fp8_at(steps, saturation=lost)) == [("precision-loss", 4, "head", severity)]


@pytest.mark.parametrize(
    ("phase", "how", "cause", "scale"),
    [
        ("backward", "underflow", "gradient-underflow", "too small"),
        ("backward", "saturation", "precision-loss", "too large"),
        ("forward", "underflow", "precision-loss", "too small"),
    ],
)
def test_the_finding_names_the_cast_and_the_way_in_which_its_scale_is_wrong(phase, how, cause, scale):
    finding = the_finding(check_fp8_at([1, 2, 3], phase=phase, **{how: 0.5}))
    assert (finding.cause, finding.source) == (cause, "train.py:7")
    assert scale in finding.remedy


def test_each_cast_with_a_wrong_scale_is_one_finding_however_many_layers_use_it():
    operands = [
        operand(saturation=0.3),
        operand(module="first", saturation=0.2),
        operand("backward", cast=place(20, "aten._to_copy"), saturation=0.5),
    ]
    run = healthy("fp8").with_probes(*(Fp8(step=step, operands=operands) for step in (1, 2, 3)))
    assert [(x.source, x.where) for x in check_fp8_scales(evidence(run))] == [
        ("train.py:20", "head"),
        ("train.py:7", "head"),
    ]


def test_casts_that_were_not_seen_are_not_checked():
    assert summary(check_fp8_at([1], cast=None)) == [("scales of fp8 operands", "not checked")]


def test_a_module_that_multiplies_in_fp8_is_not_held_to_its_copy():
    modules = Modules(step=1, modules=[compared("head", output=0.5), compared("first", output=0.5)])
    run = healthy("fp8").with_probes(modules, Fp8(step=1, operands=[operand()]))
    assert summary(kernels.check_kernels(evidence(run))) == [
        ("kernel-mismatch in head", "not checked"),
        ("kernel-mismatch", 1, "first", "failure"),
    ]


def test_twins_also_round_a_layer_whose_weights_its_parent_multiplies():
    modules = fp8_modules([Fp8(step=1, operands=[operand(bypassed=["head.base"])])])
    assert modules == [Fp8Module("head", E4M3, None), Fp8Module("head.base", E4M3, None)]


@pytest.mark.slow
def test_fp8_in_a_custom_autograd_function_is_judged(lab, fewer_twins):
    reference, suite = "python unusual.py", {"steps": 4, "must_learn": False}
    baseline = lab.baseline(reference, [], **suite)
    healthy, faulty = (
        lab.judge(f"{reference} bf16 fp8 {words}", reference, suite, baseline, precision="fp8")
        for words in ("", "zero_scale")
    )
    assert (healthy.outcome, healthy.findings, "fp8" in healthy.ran_as) == ("passed", [], True)
    assert (faulty.cause, "/ scale" in faulty.failures[0].source_text) == ("non-finite", True)


def test_twins_round_each_module_by_the_coarsest_dtype_of_each_direction():
    operands = [operand("backward", dtype=E5M2), operand("backward"), operand(), operand(module="first")]
    assert fp8_modules([Fp8(step=1, operands=operands)]) == [
        Fp8Module("first", E4M3, None),
        Fp8Module("head", E4M3, E5M2),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("words", ["emulated delayed", "torchao scaled_mm"])
def test_healthy_fp8_training_stays_in_the_bands_of_its_own_twins(lab, fewer_twins, words):
    result = lab.judge(f"python float8.py bf16 {words}", "python float8.py", precision="fp8")
    assert (result.cause, result.reason) == (None, None)
    assert "fp8" in result.ran_as


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "precision", "cause"),
    [
        ("emulated stale", "fp8", "precision-loss"),
        ("emulated unscaled", "fp8", "gradient-underflow"),
        ("torchao", "bf16", "kernel-mismatch"),
        ("", "fp8", "precision-not-applied"),
    ],
)
def test_a_real_fp8_fault_is_found_without_bands(judge_quickly, words, precision, cause):
    result = judge_quickly(f"python float8.py bf16 {words}", "python float8.py", precision)
    assert (result.cause, result.reason) == (cause, None)
    assert ("fp8" in result.ran_as) == bool(words)


WARNS = [("non-finite", None, "head", "warning")]


def with_sizes(size_at, phase="forward", steps=20):
    """A run in fp16 with a dynamic scale, in which one operator's result has that size at each step."""
    place = Place(operator="aten.mm", phase=phase, module="head", source="train.py:12")
    events = []
    for step in range(1, steps + 1):
        peaks = [Peak(place=place, size=size_at(step))]
        parts = ([], peaks) if phase == "backward" else (peaks, [])
        events.append(Peaks(step=step, activations=parts[0], gradients=parts[1]))
    return healthy("fp16", steps).with_probes(*events)


def judge_growth(run):
    return summary(check_fp16_growth(evidence(run)))


def test_the_warning_gives_the_line_the_size_and_the_step_of_the_overflow():
    finding = the_finding(check_fp16_growth(evidence(with_sizes(lambda step: 1000 * step))))
    assert (finding.source, finding.severity) == ("train.py:12", "warning")
    assert all(x in finding.seen for x in ("20,000 at step 20", "31%", "near step 66"))


def test_exponential_growth_overflows_sooner_than_a_straight_line_would():
    finding = the_finding(check_fp16_growth(evidence(with_sizes(lambda step: 65504 * 1.2 ** (step - 35)))))
    assert "near step 35" in finding.seen


@pytest.mark.parametrize(("slope", "expected"), [(125, []), (127, WARNS)])
def test_a_trend_counts_for_25_times_the_length_of_the_run(slope, expected):
    assert judge_growth(with_sizes(lambda step: slope * step)) == expected


def test_growth_may_be_exponential_or_follow_a_fall():
    assert judge_growth(with_sizes(lambda step: 2**step / 100)) == WARNS
    assert judge_growth(with_sizes(lambda step: 2000 + 1000 * abs(step - 9))) == WARNS


@pytest.mark.parametrize(
    "size_at",
    [
        lambda step: 60000,
        lambda step: 60000 - 1000 * step,
        lambda step: 20000 + 100 * step + 9000 * (step % 3),
        lambda step: 60000 if step == 20 else 5,
        lambda step: 3000 * min(step, 10),
    ],
    ids=["constant", "falling", "noisy", "spike", "levelled off"],
)
def test_a_large_value_that_does_not_grow_steadily_is_no_warning(size_at):
    assert judge_growth(with_sizes(size_at)) == []


@pytest.mark.parametrize(("steps", "expected"), [(8, []), (9, WARNS)])
def test_a_trend_needs_five_late_samples(steps, expected):
    assert judge_growth(with_sizes(lambda step: 5000 * step, steps=steps)) == expected


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({}, []),
        ({"scaler": None}, []),
        ({"scaler": None, "scale": None, "loss_factor": 512}, []),
        ({"scaler": None, "scale": None}, WARNS),
    ],
)
def test_a_gradient_warns_only_where_no_loss_scale_is_in_it(scaling, expected):
    run = with_sizes(lambda step: 3000 * step, "backward")
    for record in run.records:
        vars(record).update(scaling)
    assert judge_growth(run) == expected


def test_a_note_says_how_close_the_largest_value_came():
    (note,) = (
        x.text for x in notes_on(Case(name="x"), evidence(with_sizes(lambda step: 32752 / step))) if x.kind == "range"
    )
    assert all(x in note for x in ("activation was 32,800", "50%", "in head"))


GROWING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
net, x = nn.Linear(4, 4), torch.randn(16, 4)
optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled="fp16" in sys.argv)
for step in range(1, 30):
    with torch.autocast("cpu", torch.float16, enabled="fp16" in sys.argv):
        y = net(x)
        masked = y.masked_fill(x > 1, -65504.0).softmax(1)
        growing = y.tanh().abs() * (1000.0 * step)
        large = growing / step + y.tanh().abs() * 9000.0
    loss = (y.float() - x).square().mean() + 0.01 * masked[:, 0].float().mean() + 1e-6 * large.float().mean()
    optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
"""


def test_a_real_run_warns_of_its_growing_value_and_not_of_a_large_one_or_a_mask(lab, judge_quickly):
    (lab.programs / "growing.py").write_text(GROWING)
    result = judge_quickly("python growing.py fp16", "python growing.py", "fp16")
    assert (result.outcome, [x.source for x in result.findings if x.cause == "non-finite"]) == (
        "passed",
        ["growing.py:11"],
    )
    assert result.largest_activation == pytest.approx(20000, rel=0.1)
    assert 100 < result.largest_gradient < 65504
