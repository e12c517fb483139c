import math
from dataclasses import replace

import numpy as np

from convcheck.baseline.change import Change
from convcheck.findings import Finding
from convcheck.report import charts
from convcheck.results import CaseResult
from convcheck.trace.events import Headroom

CASE = CaseResult("c", "passed")


def titled(evidence, case=CASE):
    return {chart.title: chart for chart in charts.of_case(case, evidence)}


def test_a_healthy_case_has_the_standard_charts_and_no_marks(made_up):
    found = titled(made_up(metrics={"accuracy": {10: 0.5, 20: 0.9}}))
    assert list(found) == ["Loss", "Gradient norm", "Update norm", "accuracy", "Band used"]
    assert not any(chart.cursor or chart.departs or chart.stopped_after for chart in found.values())


def test_a_tensor_that_departs_first_gets_a_chart_and_marks_the_loss(made_up):
    tensors = [f"layer{x}.weight" for x in range(100)]
    evidence = made_up({7: {"updates": dict.fromkeys(tensors, 1.0) | {"layer3.weight": 0.5}}}, tensors=tensors)
    loss, second, *_, margin = charts.of_case(CASE, evidence)
    assert (loss.cursor, loss.departs) == ((7, "first departure, step 7"), None)
    assert (second.title, second.departs) == ("Update norm of layer3.weight", 7)
    assert second.ours[6] < second.low[6]
    assert math.isclose(np.nanmax(margin.ours), evidence.comparison.band_used)


def test_a_failure_within_the_bands_marks_its_own_step(made_up):
    case = CaseResult("c", "failed", findings=[Finding("resume", 11, None, "")])
    assert titled(made_up(), case)["Loss"].cursor == (11, "resume at step 11")


def test_a_run_that_breaks_and_stops(made_up):
    loss = titled(made_up({4: {"loss": math.inf}, 5: {"loss": math.nan}}, taken=5))["Loss"]
    assert (loss.not_finite, loss.stopped_after, loss.caption) == ([4, 5], 5, "First not finite at step 4.")


def test_the_scale_with_its_skips_and_safe_range(made_up):
    changes = {x: {"scale": 2.0**16 if x == 1 else 2.0**15, "skipped": x == 1} for x in range(1, 21)}
    probe = Headroom(kind="headroom", step=2, overflows=False, highest=3, lowest=1, tensors={})
    scale = titled(made_up(changes, probes=[probe]))["Loss scale"]
    assert scale.caption == "Safe from 2^16 to 2^18 at step 2. Skipped steps: 1."
    assert (scale.skipped, scale.low[1], scale.high[1]) == ([1], 2**16, 2**18)
    assert np.isnan(scale.high[0])


def test_without_bands_the_curves_remain_and_no_margin_is_claimed(made_up):
    found = titled(replace(made_up(), intended=frozenset({"data"})))
    assert "Band used" not in found
    assert found["Loss"].caption == "It has no band, and is not judged."
    assert not np.isnan([found["Loss"].ours, found["Loss"].theirs]).any()


def test_of_many_metrics_the_one_that_departs_is_kept(made_up):
    evidence = made_up(metrics={f"m{x}": {10: 1.0} for x in range(9)})
    evidence = replace(evidence, ranks=[replace(evidence.trace, metrics=evidence.trace.metrics | {"m8": {10: 2.0}})])
    assert titled(evidence)["m8"].departs == 10
    assert charts.left_out(evidence) == ["m5", "m6", "m7"]


def test_a_refresh_to_more_steps_keeps_the_old_band_where_it_was(made_up):
    loss = charts.of_change(Change(made_up(steps=20).baseline, made_up(steps=30).baseline))[0]
    assert [np.count_nonzero(~np.isnan(x)) for x in (loss.ours, loss.theirs, loss.high)] == [30, 20, 20]
