import math

import pytest
from made_up import RUNNING_MEAN, evidence, healthy, summary, the_finding
from made_up_shadows import BF16, deviation, lost_change, place

from convcheck.core.findings import Finding, Shared
from convcheck.judge.checks.rounding import check_lost_updates, check_precision_loss, check_stored_dtypes
from convcheck.trace.events import Masters, Unprobed
from convcheck.trace.shadow_events import PersistentDtypes, Shadowed, StoredDtype

BACKWARD = {"phase": "backward", "rounded": place(phase="backward")}
EVALUATION = {"phase": "evaluation", "sink": "read", "rounded": place(phase="evaluation")}
SINE = place(14, "aten.sin")


def check_deviations(*probes):
    return check_precision_loss(evidence(healthy("bf16").with_probes(*probes)))


@pytest.mark.parametrize(
    ("error", "fields", "severity"),
    [
        (7.9 * BF16, {}, None),
        (8.1 * BF16, {}, "failure"),
        (0.0038, {"dtype": "float16"}, None),
        (0.0040, {"dtype": "float16"}, "suspect"),
        (0.0199, {"dtype": "float16"}, "suspect"),
        (0.0201, {"dtype": "float16"}, "failure"),
        (0.2, {"explained": 0.051}, None),
        (0.2, {"explained": 0.049}, "failure"),
        (1.4 * BF16, {"magnified": SINE, "peak": 0.2}, None),
        (1.6 * BF16, {"magnified": SINE, "peak": 0.2}, "failure"),
        (1.6 * BF16, {"magnified": SINE, "peak": 0.09}, "suspect"),
        (0.021, {"magnified": SINE, "peak": 0.09}, "failure"),
        (0.029, {"dtype": "float16", **BACKWARD}, None),
        (0.099, BACKWARD, "suspect"),
        (0.101, BACKWARD, "failure"),
        (0.05, {"phase": "backward"}, "suspect"),
        (0.05, {"phase": "backward", "magnified": SINE, "peak": 0.05}, "failure"),  # it grew in the forward
        (0.099, EVALUATION, "suspect"),
        (0.101, EVALUATION, "failure"),
        (0.099, {"sink": "loss"}, None),
        (0.9, {"sink": "loss"}, "suspect"),
        (0.9, {"sink": "read"}, "suspect"),
        (0.001, {"sink": "integer"}, "failure"),
        (0.049, {"sink": "choice"}, None),
        (0.051, {"sink": "choice"}, "suspect"),
        (0.26, {"sink": "choice"}, "failure"),
        (0.97, {"sink": "choice", "explained": 0.5}, "failure"),
        (0.6, {"sink": "choice", "explained": 0.3}, None),
        (0.29, {"is_sample": True}, None),
        (0.31, {"is_sample": True}, "failure"),  # rounding has replaced the noise
        (0.04, {"is_sample": True, "unrounded_use": SINE}, "failure"),
        (math.inf, {}, None),  # in training, that is for the checks of finite values
    ],
)
def test_what_fails_and_what_warns(error, fields, severity):
    expected = [("precision-loss", 1, "head", severity)] if severity else []
    assert summary(check_deviations(deviation(error, **fields))) == expected


def test_the_finding_walks_back_to_the_line_that_rounded():
    later = deviation(0.5, step=3, rounded=place(40), phase="backward")
    finding = the_finding(check_deviations(later, deviation(0.3, magnified=SINE, peak=0.4, explained=0.002)))
    assert finding.source == "train.py:12"
    assert all(x in finding.seen for x in ("bf16", "`sin`", "train.py:14", "40%", "30%", "0.2%", "1 more line"))
    assert "train.py:14" in finding.remedy and "aten" not in finding.message


@pytest.mark.parametrize(
    ("step", "fields", "count"), [(1, {}, 0), (3, {}, 1), (1, {"is_sample": True, "unrounded_use": SINE}, 1)]
)
def test_flips_that_only_a_new_model_has_are_no_finding(step, fields, count):
    flips = deviation(0.4, step=step, sink="choice", subject="aten.topk", **fields)
    assert len(summary(check_deviations(flips, Shadowed(step=3, operators=9)))) == count


@pytest.mark.parametrize(
    ("fields", "advised"),
    [
        ({}, "that line in fp32"),
        ({"sink": "integer"}, "integer"),
        ({"sink": "choice", "subject": "aten.clamp"}, "`clamp`"),
        ({"is_sample": True, "unrounded_use": SINE}, "round it first"),
        ({"rounded": place(operator="aten.add_")}, "Add the terms"),
        ({"rounded": place(operator="aten._to_copy")}, "that tensor in fp32"),
    ],
)
def test_the_remedy_follows_what_was_seen(fields, advised):
    remedy = the_finding(check_deviations(deviation(0.5, **fields))).remedy
    assert advised in remedy and ("integer" in remedy) == (advised == "integer")


@pytest.mark.parametrize(("phase", "is_advised"), [("forward", True), ("backward", False)])
def test_the_remedy_reaches_to_the_magnifying_line_only_in_the_same_pass(phase, is_advised):
    finding = the_finding(check_deviations(deviation(0.5, magnified=place(11, phase=phase), peak=0.5)))
    assert ("train.py:11" in finding.remedy) == is_advised


def sources(verdicts):
    """The line and the severity of each finding."""
    verdicts = list(verdicts)
    return [(the_finding([x]).source, row[3]) for x, row in zip(verdicts, summary(verdicts), strict=True)]


def magnified(error, line, magnifier, module="head", peak=0.4):
    return deviation(error, rounded=place(line, module=module), magnified=place(magnifier, "aten.sin"), peak=peak)


def test_two_lines_that_lose_precision_are_two_findings_with_the_worst_first():
    faults = magnified(0.2, 12, 14), magnified(0.3, 20, 20), magnified(0.01, 30, 31, peak=0.09)
    assert sources(check_deviations(*faults)) == [
        ("train.py:20", "failure"),
        ("train.py:12", "failure"),
        ("train.py:30", "warning"),
    ]


@pytest.mark.parametrize(
    "echo",
    [magnified(0.2, 12, 14, module="first"), magnified(0.2, 13, 14), deviation(0.5, rounded=place(15))],
    ids=["the same line in another layer", "another input of the same magnifier", "a line that inherits the error"],
)
def test_an_echo_of_a_fault_is_no_finding_of_its_own(echo):
    assert sources(check_deviations(magnified(0.3, 12, 14), echo)) == [("train.py:12", "failure")]


def test_each_line_that_overflows_in_evaluation_is_reported():
    overflows = [deviation(math.inf, phase="evaluation", sink="read", rounded=place(line)) for line in (12, 20, 12)]
    assert sources(check_deviations(*overflows)) == [("train.py:12", "failure"), ("train.py:20", "failure")]


def test_an_overflow_in_evaluation_is_non_finite():
    assert summary(check_deviations(deviation(math.inf, step=10, **EVALUATION))) == [
        ("non-finite", 10, "head", "failure")
    ]


def test_a_compiled_case_is_only_suspected_of_what_eager_mode_loses():
    run = healthy("bf16").with_probes(deviation(0.5))
    run.records[-1].notes = {"graphs": 1}
    assert summary(check_precision_loss(evidence(run))) == [("precision-loss", 1, "head", "suspect")]


def test_what_could_not_be_shadowed_is_not_checked():
    assert summary(check_deviations(Unprobed(probe="shadow", step=1, reason="why", rerun=False))) == [
        ("precision-loss", "due")
    ]
    assert summary(check_deviations(Shadowed(step=1, operators=9, raised=["aten.odd"]))) == [
        ("precision-loss in aten.odd", "not checked")
    ]


@pytest.mark.parametrize(
    ("in_case", "in_reference", "kinds"),
    [
        (deviation(0.2), deviation(0.11, rounded=place(40)), [Shared]),  # its line has moved
        (deviation(0.2), deviation(0.2, rounded=place(module="wrapped.head")), [Shared]),
        (deviation(0.2), deviation(0.09), [Finding]),
        (deviation(0.2), deviation(0.2, rounded=place(module="body")), [Finding]),
        (deviation(0.05, **BACKWARD), deviation(0.05, **BACKWARD), []),
        (lost_change(1), lost_change(1), [Shared]),
        (lost_change(1), lost_change(0.4), [Finding]),
        (lost_change(0.3), lost_change(0.3), []),
    ],
)
def test_a_loss_that_the_reference_has_too_is_at_most_a_warning(in_case, in_reference, kinds):
    run = evidence(healthy("bf16").with_probes(in_case), reference=healthy().with_probes(in_reference))
    assert list(map(type, [*check_precision_loss(run), *check_lost_updates(run)])) == kinds


def judge_changes(*probes, **options):
    return summary(check_lost_updates(evidence(healthy("bf16", **options).with_probes(*probes))))


def test_small_losses_and_close_masters_pass():
    assert judge_changes() == []
    assert judge_changes(lost_change(0.049), Masters(step=20, apart={"head.bias": 0.0099})) == []


@pytest.mark.parametrize(("lost", "severity"), [(0.061, "suspect"), (0.49, "suspect"), (0.51, "failure")])
def test_the_tensor_that_loses_most_of_its_update_is_named(lost, severity):
    changes = lost_change(0.0505, tensor="first.bias"), lost_change(lost, step=3)
    assert judge_changes(*changes) == [("lost-updates", 3, "head.bias", severity)]


def test_lost_weight_decay_warns_and_a_lost_decay_of_state_fails():
    assert judge_changes(lost_change(1, share=0.01)) == [("lost-updates", 1, "head.bias", "suspect")]
    assert judge_changes(lost_change(1, share=0.01, role="state", tensor="v")) == [("lost-updates", 1, "v", "failure")]


def test_weights_that_stand_still_lead():
    assert judge_changes(lost_change(1, role="state", tensor="v"), lost_change(0.6))[0][2] == "head.bias"


def test_the_line_is_named_and_an_average_is_told_from_the_weights():
    finding = the_finding(check_lost_updates(evidence(healthy("bf16").with_probes(lost_change(1, role="other")))))
    assert finding.source == "train.py:30"
    assert all(x in finding.seen for x in ("100%", "head.bias", "no optimizer trains"))


def test_running_statistics_are_left_to_their_own_check():
    assert judge_changes(lost_change(1, role="other", tensor=RUNNING_MEAN), batch_norm=True) == []


def test_weights_that_lag_their_masters_have_no_step_since_the_start_is_not_measured():
    assert judge_changes(Masters(step=20, apart={"head.bias": 0.0101})) == [
        ("stale-weights", None, "head.bias", "suspect")
    ]


@pytest.mark.parametrize(
    ("probe", "rerun", "expected"),
    [("masters", False, [("lost-updates", "due")]), ("masters", True, []), ("headroom", False, [])],
)
def test_a_probe_that_broke_is_due(probe, rerun, expected):
    assert judge_changes(Unprobed(probe=probe, step=1, reason="why", rerun=rerun)) == expected


def test_lost_updates_are_reported_once_for_each_line_that_has_tensors_of_its_own():
    changes = [
        lost_change(0.7, place=place(30)),
        lost_change(0.6, tensor="first.bias", place=place(30)),
        lost_change(1, role="state", tensor="exp_avg of first.bias", place=place(28)),
        lost_change(0.9, role="other", place=place(50)),
        lost_change(0.8, role="other", place=place(51)),
        lost_change(0.1, role="other", tensor="total", place=place(60)),
    ]
    assert sources(check_lost_updates(evidence(healthy("bf16").with_probes(*changes)))) == [
        ("train.py:30", "failure"),
        ("train.py:50", "failure"),
        ("train.py:60", "warning"),
    ]


FP32, HALF = StoredDtype(dtype="float32", holds="float32"), StoredDtype(dtype="bfloat16", holds="bfloat16")
ROUNDED = StoredDtype(dtype="float32", holds="bfloat16")


def storing(state=None, constants=None):
    probe = PersistentDtypes(step=20, optimizer=0, state=state or {}, constants=constants or {})
    return healthy(batch_norm=True).with_probes(probe)


@pytest.mark.parametrize(("kept", "words"), [(HALF, "stored in bf16"), (ROUNDED, "rounded to bf16")])
def test_coarser_state_and_constants_warn(kept, words):
    state = evidence(storing(state={"v": kept}), reference=storing(state={"v": FP32}))
    assert summary(check_stored_dtypes(state)) == [("lost-updates", 20, "v", "suspect")]
    constant = evidence(storing(constants={"inv_freq": kept}), reference=storing(constants={"inv_freq": FP32}))
    assert summary(check_stored_dtypes(constant)) == [("precision-loss", 20, "inv_freq", "suspect")]
    assert words in the_finding(check_stored_dtypes(constant)).seen


def test_what_half_precision_holds_exactly_or_the_reference_lacks_is_no_hazard():
    ours = storing(state={"remainder": HALF, "v": FP32}, constants={"mask": HALF, RUNNING_MEAN: HALF})
    theirs = storing(state={"v": FP32}, constants={"mask": ROUNDED, RUNNING_MEAN: FP32})
    assert summary(check_stored_dtypes(evidence(ours, reference=theirs))) == []


def test_coarse_state_is_not_reported_again_beside_the_line_that_loses_its_changes():
    run = storing(state={"v": HALF}).with_probes(lost_change(1, role="state", tensor="v of head.bias"))
    assert summary(check_stored_dtypes(evidence(run, reference=storing(state={"v": FP32})))) == []


def test_a_baseline_that_lacks_them():
    assert summary(check_stored_dtypes(evidence(storing(state={"v": HALF})))) == [
        ("dtypes of state and constants", "not checked")
    ]


def test_a_real_program_with_two_faulty_lines_of_each_cause(judge_quickly):
    words = "angles indices state average"
    result = judge_quickly(f"python half_arithmetic.py bf16 {words}", "python half_arithmetic.py", steps=4)
    lines = {
        cause: [x.source_text for x in result.failures if x.cause == cause]
        for cause in ("precision-loss", "lost-updates")
    }
    assert sorted(line.split()[0] for line in lines["precision-loss"]) == ["angles", "x"]
    assert sorted(line.split("(")[0] for line in lines["lost-updates"]) == ["average[name] = ", "square.mul_"]
