import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.baseline.bands import Band
from convcheck.baseline.comparison import Comparison
from convcheck.report import charts, thinning
from convcheck.report.drawing import draw


def test_thinning_100_000_steps_keeps_a_departure_that_is_no_extreme():
    steps, at = 100_000, 54_320
    reference = np.random.default_rng(0).uniform(1, 3, steps)
    reference[at] = 2
    ours = reference.copy()
    ours[at], ours[at + 5] = 2.3, 9
    band = Band(np.arcsinh(reference), np.full(steps, 0.001), np.ones(steps))
    drawing = draw(charts.of_signal("loss", Comparison({"loss": ours}, {"loss": band}), {}, steps))
    assert drawing.thinned
    assert len(drawing.values.ours) < 9 * thinning.STRETCHES
    for panel in (drawing.values, drawing.strip):
        x, y = panel.departure
        assert x == (at + 0.5) / steps
        assert (x, y) in panel.ours
        assert y > max(edge for across, edge in panel.band if across in (x, 0))
    assert max(drawing.values.ours, key=lambda point: point[1])[0] == (at + 5.5) / steps


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data(), st.sampled_from(["signal", "scale", "margin"]))
def test_any_numbers_stay_in_the_frame(any_series, data, kind):
    series = [np.resize(data.draw(any_series), 6) for _ in range(5)]
    with np.errstate(all="raise", under="ignore"):
        drawing = draw(charts.Chart("", "", *series, kind))
    for panel in filter(None, (drawing.values, drawing.strip)):
        heights = [y for y, _ in panel.ticks]
        assert all(0 <= x <= 1 for x in [*np.round(panel.band + panel.ours + panel.theirs, 9).flat, *heights])
        assert len({label for _, label in panel.ticks}) == len(panel.ticks) <= 8
