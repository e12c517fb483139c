import pytest
from made_up import RUNNING_MEAN, evidence, healthy, summary, the_finding
from made_up_shadows import lost_change

from convcheck.judge.checks.rounding import check_lost_updates
from convcheck.trace.events import Masters, Unprobed


def said(*probes, **options):
    return summary(check_lost_updates(evidence(healthy("bf16", **options).with_probes(*probes))))


def test_healthy():
    assert said() == []
    assert said(lost_change(0.049), Masters(step=20, apart={"head.bias": 0.0099})) == []


@pytest.mark.parametrize(("lost", "severity"), [(0.061, "suspect"), (0.49, "suspect"), (0.51, "failure")])
def test_the_tensor_that_loses_most_of_its_update_is_named(lost, severity):
    changes = lost_change(0.0505, tensor="first.bias"), lost_change(lost, step=3)
    assert said(*changes) == [("lost-updates", 3, "head.bias", severity)]


def test_lost_weight_decay_warns_and_a_lost_decay_of_state_fails():
    assert said(lost_change(1, share=0.01)) == [("lost-updates", 1, "head.bias", "suspect")]
    assert said(lost_change(1, share=0.01, role="state", tensor="v")) == [("lost-updates", 1, "v", "failure")]


def test_weights_that_stand_still_lead():
    assert said(lost_change(1, role="state", tensor="v"), lost_change(0.6))[0][2] == "head.bias"


def test_the_line_is_named_and_an_average_is_told_from_the_weights():
    finding = the_finding(check_lost_updates(evidence(healthy("bf16").with_probes(lost_change(1, role="other")))))
    assert finding.source == "train.py:30"
    assert "100% of a change to head.bias, which no optimizer trains, is too small" in finding.seen


def test_running_statistics_are_left_to_their_own_check():
    assert said(lost_change(1, role="other", tensor=RUNNING_MEAN), batch_norm=True) == []


def test_weights_that_lag_their_masters_have_no_step_since_the_start_is_not_measured():
    assert said(Masters(step=20, apart={"head.bias": 0.0101})) == [("stale-weights", None, "head.bias", "suspect")]


@pytest.mark.parametrize(
    ("probe", "rerun", "expected"),
    [("masters", False, [("lost-updates", "due")]), ("masters", True, []), ("headroom", False, [])],
)
def test_a_probe_that_broke_is_due(probe, rerun, expected):
    assert said(Unprobed(probe=probe, step=1, reason="why", rerun=rerun)) == expected


@pytest.mark.parametrize(("ours", "theirs", "severities"), [(1, 1, ["warning"]), (1, 0.4, ["failure"]), (0.3, 0.3, [])])
def test_what_the_reference_loses_too_is_at_most_a_warning(ours, theirs, severities):
    run, reference = healthy("bf16").with_probes(lost_change(ours)), healthy().with_probes(lost_change(theirs))
    assert [x[3] for x in summary(check_lost_updates(evidence(run, reference=reference)))] == severities
