"""Which references `check` and `init` use, and which a refresh accepts. tests/cli/test_check.py has real runs."""

import math
from types import SimpleNamespace

import pytest
from made_up import evidence, healthy

from convcheck.api.reference_trial import explain_failed_forcing, find_refusal, has_level_loss
from convcheck.judge.checks.nonfinite import blow_up_step
from convcheck.judge.coverage import warn_if_inconclusive
from convcheck.trace.events import OptimizerState


@pytest.fixture(autouse=True)
def _runs_have_no_files(monkeypatch):
    for module in ("api.reference_trial", "judge.record"):
        monkeypatch.setattr(f"convcheck.{module}.find_run_error", lambda run: None)
    monkeypatch.setattr("convcheck.judge.record.end_of_log", lambda run: "")


def as_run(trace):
    return SimpleNamespace(ranks=[trace])


def level(updates=1.0, **state):
    """Return a run whose loss stays at 2, and whose optimizer starts with this state."""
    run = healthy().multiply("updates", updates)
    for record in run.records:
        record.loss = 2.0
    run.records[0].state = OptimizerState(tensors=4 if state else 0, sizes=state)
    return run


def test_a_forced_run_that_is_still_in_half_precision_is_no_reference():
    own = as_run(healthy("bf16"))
    assert explain_failed_forcing(as_run(healthy()), own) is None
    assert "still ran as 100% bf16" in explain_failed_forcing(own, own)


@pytest.mark.parametrize("factor", [100, math.nan])
def test_forcing_is_blamed_for_a_divergence_only_if_the_programs_own_run_is_fine(factor):
    forced = as_run(healthy().multiply("loss", factor, since=8))
    assert "diverge at step 8" in explain_failed_forcing(forced, as_run(healthy("fp16", skipped=[8])))
    for own in (healthy("bf16").multiply("loss", factor, since=12), healthy("fp16", skipped=range(8, 21))):
        assert explain_failed_forcing(forced, as_run(own)) is None


def test_a_forced_run_with_other_dropout_masks_is_no_reference():
    forced, own = healthy(), healthy("bf16")
    forced.at(20).notes, own.at(20).notes = {"attention_dropout": "math"}, {"attention_dropout": "flash"}
    assert "flash kernel" in explain_failed_forcing(as_run(forced), as_run(own))


@pytest.mark.parametrize("state", [{"step": 300.0, "exp_avg": 0.1}, {"momentum_buffer": 0.1}])
def test_a_resumed_run_need_not_learn_however_small_its_updates_are(state):
    run = level(1e-6, **state)
    assert (find_refusal(as_run(run)), has_level_loss(as_run(run))) == (None, False)
    assert warn_if_inconclusive(evidence(run, reference=run)) == []


@pytest.mark.parametrize("state", [{}, {"step": 0.0, "sum": 0.1}])
def test_a_fresh_run_whose_weights_hardly_move_is_refused(state):
    assert "does not learn" in find_refusal(as_run(level(1e-6, **state)))


def test_a_level_loss_with_weights_that_train_gets_a_suite_that_allows_it():
    assert (has_level_loss(as_run(level())), find_refusal(as_run(level()))) == (True, None)
    assert not has_level_loss(as_run(healthy()))


def test_one_easy_first_batch_does_not_make_a_resumed_run_diverge():
    run = level(step=300.0).multiply("loss", 0.01, until=1)
    assert blow_up_step([run]) is None
    assert blow_up_step([run.multiply("loss", 20, since=12)]) == 12
