from convcheck.report import charts, sparkline
from convcheck.trace.signals import LOSS


def lines(evidence):
    baseline = evidence.baseline
    return sparkline.lines(charts.of_signal(LOSS, evidence.comparison, baseline.signals, baseline.steps))


def test_one_bad_step_in_a_long_run_shows(made_up):
    reference, ours, marks = lines(made_up({777: {"loss": 9.0}}, steps=1000))
    assert marks.count("^") == ours.count("█") == 1
    assert marks.index("^") == ours.index("█")
    assert "█" not in reference


def test_no_curve_without_a_loss(made_up):
    assert lines(made_up({x: {"loss": None} for x in range(1, 21)})) == []


def test_a_replay_is_not_called_the_reference(made_up):
    evidence = made_up({})
    chart = charts.of_signal(LOSS, evidence.comparison, evidence.baseline.signals, evidence.baseline.steps)
    assert [sparkline.lines(chart, replayed)[0].split()[0] for replayed in (False, True)] == ["reference", "replay"]
