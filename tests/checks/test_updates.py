import pytest
from made_up import evidence, healthy, summary

from convcheck.checks.updates import check
from convcheck.trace.events import Masters, Unprobed, Updates


def said(*probes):
    return summary(check(evidence(healthy("bf16").with_probes(*probes))))


def test_healthy():
    assert said() == []
    assert said(Updates(step=3, lost={"head.bias": 0.049}), Masters(step=20, apart={"head.bias": 0.0099})) == []


@pytest.mark.parametrize(("lost", "severity"), [(0.051, "suspect"), (0.49, "suspect"), (0.51, "failure")])
def test_the_tensor_that_loses_most_of_its_update_is_named(lost, severity):
    probe = Updates(step=3, lost={"first.bias": 0.0505, "head.bias": lost})
    assert said(probe) == [("lost-updates", 3, "head.bias", severity)]


def test_weights_that_lag_their_masters_have_no_step_since_the_start_is_not_measured():
    assert said(Masters(step=20, apart={"head.bias": 0.0101})) == [("stale-weights", None, "head.bias", "suspect")]


@pytest.mark.parametrize(
    ("probe", "rerun", "expected"),
    [
        ("updates", False, [("lost-updates", "due")]),
        ("masters", False, [("lost-updates", "due")]),
        ("updates", True, []),
        ("headroom", False, []),
    ],
)
def test_a_probe_that_broke_is_due(probe, rerun, expected):
    assert said(Unprobed(probe=probe, step=1, reason="why", rerun=rerun)) == expected
