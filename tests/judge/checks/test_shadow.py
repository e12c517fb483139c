import math

import pytest
from made_up import evidence, healthy, summary, the_finding
from made_up_shadows import BF16, deviation, place

from convcheck.judge.checks.rounding import check_precision_loss
from convcheck.trace.events import Unprobed
from convcheck.trace.shadow_events import Shadowed

BACKWARD = {"phase": "backward", "rounded": place(phase="backward")}
EVALUATION = {"phase": "evaluation", "sink": "read", "rounded": place(phase="evaluation")}
SINE = place(14, "aten.sin")


def verdicts(*probes):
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
        (0.029, {"dtype": "float16", **BACKWARD}, "silent suspect"),
        (0.099, BACKWARD, "suspect"),
        (0.101, BACKWARD, "failure"),
        (0.05, {"phase": "backward"}, "failure"),  # it arose in the forward
        (0.099, EVALUATION, "suspect"),
        (0.101, EVALUATION, "failure"),
        (0.099, {"sink": "loss"}, "silent suspect"),
        (0.9, {"sink": "loss"}, "suspect"),
        (0.9, {"sink": "read"}, "suspect"),
        (0.001, {"sink": "integer"}, "failure"),
        (math.inf, {}, None),  # in training, that is for the checks of finite values
    ],
)
def test_what_fails_and_what_warns(error, fields, severity):
    expected = [("precision-loss", 1, "head", severity)] if severity else []
    assert summary(verdicts(deviation(error, **fields))) == expected


def test_the_finding_walks_back_to_the_line_that_rounded():
    later = deviation(0.5, step=3, rounded=place(40), phase="backward")
    finding = the_finding(verdicts(later, deviation(0.3, magnified=SINE, peak=0.4, explained=0.002)))
    assert finding.source == "train.py:12"
    assert finding.seen == (
        "aten.mul in head, at train.py:12, rounds to bf16. aten.sin in head, at train.py:14, magnifies the error to "
        "40%. An operand of aten.mm is 30% away from its fp32 shadow; the rounding of matmuls explains 0.2%. "
        "1 more line is affected."
    )
    assert finding.remedy == "Keep that value in fp32, up to and including aten.sin."


def test_an_overflow_in_evaluation_is_non_finite():
    assert summary(verdicts(deviation(math.inf, step=10, **EVALUATION))) == [("non-finite", 10, "head", "failure")]


def test_a_compiled_case_is_only_suspected_of_what_eager_mode_loses():
    run = healthy("bf16").with_probes(deviation(0.5))
    run.records[-1].notes = {"graphs": 1}
    assert summary(check_precision_loss(evidence(run))) == [("precision-loss", 1, "head", "suspect")]


def test_what_could_not_be_shadowed_is_not_checked():
    assert summary(verdicts(Unprobed(probe="shadow", step=1, reason="why", rerun=False))) == [("precision-loss", "due")]
    assert summary(verdicts(Shadowed(step=1, operators=9, raised=["aten.odd"]))) == [
        ("precision-loss in aten.odd", "not checked")
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "severities"),
    [
        (deviation(0.2), deviation(0.11, rounded=place(40)), ["warning"]),  # its line has moved
        (deviation(0.2), deviation(0.09), ["failure"]),
        (deviation(0.2), deviation(0.2, rounded=place(module="body")), ["failure"]),
        (deviation(0.05, **BACKWARD), deviation(0.05, **BACKWARD), []),
    ],
)
def test_a_loss_that_the_reference_has_too_is_at_most_a_warning(ours, theirs, severities):
    said = check_precision_loss(evidence(healthy("bf16").with_probes(ours), reference=healthy().with_probes(theirs)))
    assert [x[3] for x in summary(said)] == severities
