import math
from dataclasses import replace

import numpy as np
import pytest
from made_up import evidence, healthy

from convcheck.baseline.change import Change
from convcheck.baseline.model import Spread
from convcheck.core.findings import Finding
from convcheck.core.results import CaseResult
from convcheck.report import charts
from convcheck.report.results_json import read_results
from convcheck.report.stored import Stored
from convcheck.trace.events import Headroom
from convcheck.trace.reader import read_run
from convcheck.trace.signals import LOSS

CASE = CaseResult("c", "passed")


def titled(evidence, case=CASE):
    return {chart.title: chart for chart in charts.chart_case(case, evidence).charts}


def test_a_healthy_case_has_the_standard_charts_and_no_marks(made_up):
    found = titled(made_up(metrics={"accuracy": {10: 0.5, 20: 0.9}}))
    assert list(found) == ["Loss", "Gradient norm", "Update norm", "accuracy", "Band used"]
    assert not any(chart.cursor or chart.departure or chart.stopped_after for chart in found.values())


def test_a_tensor_that_departs_first_gets_a_chart_and_marks_no_other(made_up):
    tensors = [f"layer{x}.weight" for x in range(100)]
    evidence = made_up({7: {"updates": dict.fromkeys(tensors, 1.0) | {"layer3.weight": 0.5}}}, tensors=tensors)
    loss, second, *_, margin = charts.chart_case(CASE, evidence).charts
    assert (loss.cursor, loss.departure) == (None, None)
    assert second.cursor == (7, "first out of band, step 7")
    assert (second.title, second.departure) == ("Update norm of layer3.weight", 7)
    assert second.values[6] < second.low[6]
    assert math.isclose(np.nanmax(margin.values), evidence.comparison.band_used)


def test_a_failure_within_the_bands_marks_its_own_step(made_up):
    case = CaseResult("c", "failed", findings=[Finding("resume", 11, None, "")])
    assert titled(made_up(), case)["Loss"].cursor == (11, "resume at step 11")


def test_a_run_that_breaks_and_stops(made_up):
    loss = titled(made_up({4: {"loss": math.inf}, 5: {"loss": math.nan}}, taken=5))["Loss"]
    assert (loss.not_finite, loss.stopped_after) == ([4, 5], 5) and "step 4" in loss.caption


def test_the_reference_is_fp32_itself_where_the_twins_lie_far_from_it(made_up):
    evidence = made_up()
    baseline, fp32 = evidence.baseline, evidence.baseline.signals[LOSS]
    far = {kind: x | {LOSS: Spread(x[LOSS].offset + 1.5, x[LOSS].deviation)} for kind, x in baseline.spreads.items()}
    baseline = replace(baseline, spreads=far)
    loss = titled(replace(evidence, baseline=baseline))["Loss"]
    assert loss.reference.tolist() == fp32.tolist()
    assert (loss.low > 3 * fp32).all()
    assert charts.chart_refresh(Change(baseline, baseline)).charts[0].reference.tolist() == fp32.tolist()


def test_a_real_runs_charts_hold_its_traces_and_agree_with_its_result(real_run):
    (suite,) = read_results(real_run).suites
    for case in suite.cases[:2]:
        evidence = Stored(real_run).evidence(suite, case)
        found, (trace,) = titled(evidence, case), read_run(real_run / case.folder)
        reference = read_run(real_run / case.replay_folder)[0] if case.replay_folder else evidence.reference
        assert found["Loss"].values.tolist() == [x.loss for x in trace.steps]
        assert found["Loss"].reference == pytest.approx([x.loss for x in reference.steps], rel=1e-5)
        assert found["Loss scale"].values.tolist() == [x.scale for x in trace.steps]
        assert (np.flatnonzero(np.isnan(found["Gradient norm"].values)) + 1).tolist() == case.skipped_steps
        assert [x.step for x in found["Loss scale"].safe] == sorted({x.step for x in evidence.probed(Headroom)})
        table = charts.select_peaks(charts.find_peaks(evidence.comparison))
        for peak in (max(x.share for x in table), np.nanmax(found["Band used"].values)):
            assert peak == pytest.approx(case.band_used, abs=1e-3)


def test_the_table_keeps_the_farthest_signal_when_others_depart_before_it(made_up):
    tensors = [f"layer{x}.weight" for x in range(9)]
    changes = {2: {"updates": dict.fromkeys(tensors, 1.2)}, 9: {"loss": 50.0}}
    *earliest, farthest = charts.select_peaks(charts.find_peaks(made_up(changes, tensors=tensors).comparison))
    assert {x.departure for x in earliest} == {2}
    assert (farthest.signal, farthest.step) == (LOSS, 9)


def test_a_caption_counts_drift_as_the_header_does(made_up):
    evidence = made_up({x: {"loss": (1 + 1 / x) * 1.015} for x in range(1, 21)})
    assert f"uses {evidence.comparison.band_used:.0%} of it" in titled(evidence)["Loss"].caption


def safe_scales(made_up, *probes):
    changes = {x: {"scale": 2.0**16 if x == 1 else 2.0**15, "skipped": x == 1} for x in range(1, 21)}
    probes = [Headroom(step=at, overflows=top < 0, highest=top, lowest=low, tensors={}) for at, low, top in probes]
    return titled(made_up(changes, probes=probes))["Loss scale"]


def test_safe_scales_stand_only_at_probed_steps_and_an_untried_end_is_open(made_up):
    scale = safe_scales(made_up, (1, None, -2), (2, 1, 3), (20, None, 2))
    assert scale.safe == [
        charts.SafeScales(1, 2**14, 2**14, is_open=True),
        charts.SafeScales(2, 2**16, 2**18, is_open=False),
        charts.SafeScales(20, 2**15, 2**17, is_open=True),
    ]
    assert np.isnan([scale.low, scale.high]).all()
    assert scale.skipped == [1] and "from 2^16 to 2^18 at step 2" in scale.caption


def test_a_scale_is_safe_only_if_it_is_on_every_rank(made_up):
    assert safe_scales(made_up, (2, 1, 5), (2, None, 3)).safe == [charts.SafeScales(2, 2**16, 2**18, is_open=False)]
    assert safe_scales(made_up, (2, 4, 5), (2, None, 3)).safe == []


def test_without_bands_the_curves_remain_and_no_margin_is_claimed(made_up):
    found = titled(replace(made_up(), intended=frozenset({"data"})))
    assert "Band used" not in found
    assert "no band" in found["Loss"].caption
    assert not np.isnan([found["Loss"].values, found["Loss"].reference]).any()


def test_a_loss_without_a_band_gives_the_loss_gap_that_failed_the_case(made_up):
    case = CaseResult("c", "failed", findings=[Finding("precision-loss", 20, None, "")], loss_gap=0.36)
    loss = titled(replace(made_up(), intended=frozenset({"data"})), case)["Loss"]
    assert "loss gap is 0.36" in loss.caption and "not judged" not in loss.caption


def test_the_brief_set_has_the_loss_and_the_signal_that_leaves_its_band_first(made_up):
    tensors = dict.fromkeys((f"layer{x}.weight" for x in range(100)), 1.0)
    evidence = made_up({7: {"updates": tensors | {"layer3.weight": 0.5}}}, tensors=tensors)
    titles = [chart.title for chart in charts.chart_case_briefly(CASE, evidence).charts]
    assert titles == ["Loss", "Update norm of layer3.weight", "Gradient norm"]


def test_of_many_metrics_the_one_that_departs_is_kept(made_up):
    evidence = made_up(metrics={f"m{x}": {10: 1.0} for x in range(9)})
    evidence = replace(evidence, ranks=[replace(evidence.trace, metrics=evidence.trace.metrics | {"m8": {10: 2.0}})])
    assert titled(evidence)["m8"].departure == 10
    assert charts.list_uncharted_metrics(evidence) == ["m5", "m6", "m7"]


def test_a_refresh_to_more_steps_keeps_the_old_band_where_it_was(made_up):
    loss = charts.chart_refresh(Change(made_up(steps=20).baseline, made_up(steps=30).baseline)).charts[0]
    assert [np.count_nonzero(~np.isnan(x)) for x in (loss.values, loss.reference, loss.high)] == [30, 20, 20]


def test_the_band_of_an_fp8_case_is_not_called_bf16s():
    legends = [charts.chart_case(CASE, evidence(healthy(name))).legend.band for name in ("bf16", "fp8")]
    assert ["bf16" in x for x in legends if "rounding explains" in x] == [True, False]
