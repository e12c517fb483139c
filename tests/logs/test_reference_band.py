import re
from dataclasses import replace

import numpy as np
import pytest
from made_up_logs import STEPS, after, falling, log

from convcheck.logs.model import Unreadable
from convcheck.logs.verdict import Reference, judge

LOSS = falling(99)


def against(run, *references):
    return judge(run, [Reference.of(x) for x in references])[0]


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("interval", [1, 10, 50])
@pytest.mark.parametrize("reference_interval", [1, 20])
def test_other_noise_passes_at_any_pair_of_intervals(count, interval, reference_interval):
    seed = count * interval + reference_interval
    references = [log(falling(seed + 1 + at, 0.05), reference_interval) for at in range(count)]
    assert against(log(falling(seed, 0.05), interval), *references).outcome == "passed"


@pytest.mark.parametrize("count", [1, 5])
def test_the_reported_sensitivity_is_the_real_one(count):
    references = [log(falling(seed)) for seed in range(count)]
    least = float(re.search(r"rise of loss by ([\d.]+)", against(log(LOSS), *references).notes[-1])[1])
    assert least < (0.04 if count == 1 else 0.02)
    result = against(log(after(1001, LOSS, LOSS + 1.5 * least)), *references)
    assert result.cause == "curve" and result.band_used > 1
    assert against(log(after(1001, LOSS, LOSS + 0.5 * least)), *references).outcome == "passed"


@pytest.mark.parametrize("factor", [1.15, 0.85])
def test_a_departure_to_either_side_is_placed(factor):
    assert against(log(after(1001, LOSS, factor * LOSS)), log(falling())).failures[0].step == 1001


def test_references_that_lie_apart_widen_the_band():
    references = [log(falling(seed) * factor) for seed, factor in enumerate((0.95, 1, 1.05))]
    assert against(log(1.12 * LOSS), *references).outcome == "passed"
    assert against(log(1.12 * LOSS), references[1]).outcome == "failed"


def test_a_reference_that_repeats_counts_once():
    assert "one reference" in against(log(LOSS), log(falling()), log(falling())).notes[-1]


def test_a_departure_that_comes_back_is_a_warning():
    result = against(log(np.where((STEPS > 900) & (STEPS < 1500), 1.2, 1) * LOSS), log(falling()))
    assert [(x.cause, x.severity) for x in result.findings] == [("curve", "warning")]


@pytest.mark.parametrize(
    ("first", "last", "factor", "step"),
    [(1851, 2000, 1.15, 1801), (1901, 2000, 1.05, 1901), (1201, 1300, 1.15, 1201), (1201, 1300, 1.05, None)],
)
def test_a_brief_departure_is_a_warning_if_it_is_far_or_at_the_end(first, last, factor, step):
    result = against(log(np.where((first <= STEPS) & (last >= STEPS), factor, 1) * LOSS), log(falling()))
    assert (result.outcome, result.band_used > 1) == ("passed", True)
    assert [(x.cause, x.step) for x in result.warnings] == ([("curve", step)] if step else [])


def test_a_run_that_lags_a_little_is_in_its_band_from_the_first_window():
    lagging = falling(1, steps=0.85 * STEPS)
    assert against(log(lagging), log(falling())).band_used < 1


def test_the_held_out_loss_is_held_to_the_references_too():
    result = against(log(LOSS, 50, held_out=1.3 * LOSS), log(falling(), 50, held_out=falling(1)))
    assert [x.where for x in result.failures] == ["val_loss"]


def test_a_short_run_is_judged_as_far_as_it_goes_and_that_is_said():
    run = log(LOSS)
    result = against(replace(run, loss=run.loss.select(slice(900))), log(falling()))
    assert result.outcome == "passed" and [x.cause for x in result.warnings] == ["ended-early"]


def test_what_shares_no_steps_cannot_be_judged():
    run = log(LOSS)
    assert against(replace(run, loss=replace(run.loss, unit="epoch")), run).outcome == "error"
    assert against(replace(run, loss=replace(run.loss, steps=STEPS + 5000)), run).outcome == "error"


def test_a_rise_that_the_references_share_is_a_warning():
    runs = [log(after(1200, falling(seed), 4 * falling(seed))) for seed in range(2)]
    assert [(x.cause, x.severity) for x in against(*runs).findings] == [("blow-up", "warning")]


def test_a_reference_that_blew_up_is_left_out():
    broken = log(after(1200, falling(), 9 * falling()))
    assert "blow-up" in against(log(LOSS), broken).reason
    assert against(log(LOSS), broken, log(falling())).outcome == "passed"


def test_a_reference_that_is_not_finite_is_refused():
    with pytest.raises(Unreadable, match="nan at step 700"):
        Reference.of(log(after(700, LOSS, np.nan)))
