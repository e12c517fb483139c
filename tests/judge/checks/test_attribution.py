import pytest
from made_up import baseline, evidence, healthy
from made_up_shadows import BF16, deviation, place

from convcheck.judge.diagnosis import diagnose

GRADIENT = {"phase": "backward", "sink": "gradient", "subject": "head.weight", "rounded": place(operator="aten.add_")}


def lead(line, distance=0.03, **options):
    run = healthy("bf16").with_probes(line).turn("gradient", distance, only=["head.weight"])
    return diagnose(evidence(run, **options)).findings[0]


def test_a_line_under_the_threshold_is_named_if_its_error_is_the_one_that_failed():
    finding = lead(deviation(0.025, explained=0.002, **GRADIENT))
    assert (finding.cause, finding.source, finding.severity) == ("precision-loss", "train.py:12", "failure")
    assert all(x in finding.seen for x in ("2.5%", "3% off", "head.weight"))


def test_without_a_departure_that_line_is_no_finding():
    assert diagnose(evidence(healthy("bf16").with_probes(deviation(0.025, **GRADIENT)))).findings == []


@pytest.mark.parametrize(
    ("line", "distance", "is_blamed"),
    [
        (deviation(0.021, **GRADIENT), 0.03, True),
        (deviation(0.019, **GRADIENT), 0.03, False),
        (deviation(0.025, explained=0.01, **GRADIENT), 0.03, False),
        (deviation(0.025, **GRADIENT | {"subject": "first.weight"}), 0.03, False),
        (deviation(0.025, sink="loss"), 0.03, False),
        (deviation(0.025, phase="evaluation"), 0.03, False),
        (deviation(0.025), 0.03, True),
        (deviation(0.04, sink="choice"), 0.03, False),
        (deviation(0.025, dtype="float16", **GRADIENT), 0.3, False),
        (deviation(0.005, dtype="float16"), 0.04, True),  # a warning by itself, which later layers may amplify
        (deviation(0.005, dtype="float16"), 1.0, False),
    ],
)
def test_a_line_is_blamed_only_for_a_departure_of_its_own_size_and_place(line, distance, is_blamed):
    assert lead(line, distance).cause == ("precision-loss" if is_blamed else "gradient-direction")


@pytest.mark.parametrize(("roundoffs", "cause"), [(2.9, "gradient-direction"), (3.1, "precision-loss")])
def test_a_line_of_a_healthy_size_is_not_blamed_even_for_a_small_fault(roundoffs, cause):
    assert lead(deviation(roundoffs * BF16), 0.015, baseline=baseline(spread=0.001)).cause == cause


def test_a_small_error_that_left_the_first_steps_alone_is_not_blamed_for_a_later_drift():
    run = healthy("bf16").with_probes(deviation(7.9 * BF16)).multiply("loss", 1.04, since=9)
    assert [x.cause for x in diagnose(evidence(run, baseline=baseline(spread=0.001))).findings] == ["curve"]
