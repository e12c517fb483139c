import math
from dataclasses import replace

from convcheck.core.results import CaseResult
from convcheck.judge.evidence import Purpose, Rerun
from convcheck.report import charts, sparkline


def lines(evidence):
    return sparkline.lines(charts.of_case(CaseResult("c", "failed"), evidence)[0], charts.key_of(evidence))[1:]


def test_one_bad_step_in_a_long_run_shows(made_up):
    reference, ours, marks = lines(made_up({777: {"loss": 9.0}}, steps=1000))
    assert marks.count("^") == ours.count("█") == 1
    assert marks.index("^") == ours.index("█")
    assert "█" not in reference and reference.endswith("from 2 to 1.001")
    assert "fp16 rounding" in marks


def test_a_spike_and_a_nan_show_without_a_band(made_up):
    evidence = made_up({777: {"loss": 9.0}, 305: {"loss": math.nan}}, steps=1000)
    _, ours = lines(replace(evidence, intended=frozenset({"data"})))
    bars = ours.split()[2]
    assert (bars.index("x"), bars.index("█")) == (305 // 20, 777 // 20)


def test_no_curve_without_a_loss(made_up):
    assert lines(made_up({x: {"loss": None} for x in range(1, 21)})) == []


def test_a_replay_is_drawn_and_named_as_one(made_up):
    replay = Rerun(Purpose.REPLAY, made_up({20: {"loss": 1.06}}).ranks)
    plain, replayed = (lines(made_up().with_reruns(reruns))[0] for reruns in ([], [replay]))
    assert "replay" not in plain and plain.endswith("to 1.05")
    assert "fp32 replay" in replayed and replayed.endswith("to 1.06")
