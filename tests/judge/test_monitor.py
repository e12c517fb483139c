"""The outcome of a watched job, from made-up samples."""

import pytest
from made_up import healthy

from convcheck.core.results import SamplePoint
from convcheck.judge.monitor import MAX_POINTS, Monitor, Points


@pytest.mark.parametrize(("code", "outcome"), [(0, "passed"), (None, "passed"), (1, "error"), (-9, "error")])
def test_a_job_that_ends_badly_does_not_pass(code, outcome):
    monitor = Monitor()
    monitor.add_sample([healthy()])
    monitor.end(code)
    assert monitor.result().outcome == outcome
    assert ("at least" in monitor.describe_samples()) == (code in (None, -9))


def test_a_million_steps_keep_their_mean_and_their_worst_error_in_few_points():
    points = Points()
    for step in range(100, 1_000_001, 100):
        points.add(SamplePoint(step, step, None, None, float(step == 777_700), None))
    merged = points.to_list()
    assert MAX_POINTS / 2 <= len(merged) <= MAX_POINTS
    assert sum(x.loss * x.count for x in merged) / 10_000 == pytest.approx(500_050)
    assert [x.step for x in merged if x.local_error] == [pytest.approx(777_700, abs=5000)]
