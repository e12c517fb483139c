import pytest

from convcheck.observe.steps import (
    MOST_BACKWARDS_PER_STEP,
    MOST_STEPS_OF_OTHERS,
    BackwardBegins,
    Decision,
    GradientsCleared,
    OptimizerArrives,
    OptimizerCalled,
    OptimizerReturned,
    ScaleReported,
    ScalerSeen,
    ScalerStepBegins,
    ScalerStepEnds,
    ScalerUpdated,
    StepRecorded,
    StepTracker,
)

BACKWARD = BackwardBegins()
SCALED_BACKWARD = [ScalerSeen(), BACKWARD]


def update(index=0, finite=True):
    return [OptimizerArrives(index), OptimizerCalled(), OptimizerReturned(), StepRecorded(index, finite)]


STEP = [BACKWARD, *update()]
STEP_OF_TWO = [BACKWARD, *update(0), *update(1)]


def after(*events, last_step=5):
    """A tracker that has gone on through all these events."""
    tracker = StepTracker(last_step)
    assert [tracker.handle(event) for event in events] == [Decision.GO_ON] * len(events)
    return tracker


def never_asked():
    raise AssertionError("the host would wait for the device")


def test_a_step_ends_when_it_is_recorded():
    tracker = after(*STEP, BACKWARD, BACKWARD)
    assert (tracker.done, tracker.step, tracker.backwards) == (1, 2, 2)
    tracker.handle(StepRecorded(0, True))
    assert (tracker.done, tracker.step, tracker.backwards) == (2, 3, 0)


def test_a_later_stage_is_not_trained_to_its_end():
    others = [BACKWARD, *update(1)] * (MOST_STEPS_OF_OTHERS - 1)
    tracker = after(*STEP, *others, *STEP, *others, BACKWARD, *update(1))
    assert tracker.handle(BACKWARD) is Decision.DONE


def test_further_optimizers_belong_to_the_first_ones_step():
    tracker = after(*STEP_OF_TWO, *STEP_OF_TWO, *update(1))
    assert (tracker.done, tracker.records, tracker.step_of(0), tracker.step_of(1)) == (2, 5, 3, 2)


def test_it_is_done_at_the_first_backward_after_the_last_step():
    assert after(*STEP * 4).handle(BACKWARD) is Decision.GO_ON
    assert after(*STEP * 5).handle(BACKWARD) is Decision.DONE


@pytest.mark.parametrize(("events", "last_step"), [(STEP_OF_TWO * 2 + STEP, 3), (STEP, 1)])
def test_a_further_optimizer_gets_its_turn_in_the_last_step(events, last_step):
    tracker = after(*events, BACKWARD, *update(1), BACKWARD, last_step=last_step)
    assert tracker.handle(OptimizerArrives(0)) is Decision.DONE


def test_a_resumed_process_counts_on():
    tracker = StepTracker(5)
    tracker.done = 4
    assert [tracker.handle(event) for event in [*STEP, BACKWARD]][-2:] == [Decision.GO_ON, Decision.DONE]
    assert (tracker.done, tracker.records) == (5, 1)


def test_a_run_is_lost_after_an_update_that_is_not_finite():
    assert after(BACKWARD, *update(finite=False)).handle(BACKWARD) is Decision.LOST


def test_a_run_that_is_lost_in_its_last_step_is_done():
    assert after(*STEP * 4, BACKWARD, *update(finite=False)).handle(BACKWARD) is Decision.DONE


def test_endless_backwards_mean_that_no_optimizer_is_seen():
    assert after(*[BACKWARD] * MOST_BACKWARDS_PER_STEP).handle(BACKWARD) is Decision.NO_OPTIMIZER


def test_an_optimizer_may_step_another_from_within():
    assert after(OptimizerCalled(), OptimizerCalled(), OptimizerReturned()).depth == 1


@pytest.mark.parametrize(("within", "decision"), [([], Decision.SKIPPED), (update(), Decision.GO_ON)])
def test_a_scaler_skips_by_not_calling_the_optimizer(within, decision):
    assert after(*STEP, *SCALED_BACKWARD, ScalerStepBegins(), *within).handle(ScalerStepEnds()) is decision


@pytest.mark.parametrize(("fell", "decision"), [(True, Decision.SKIPPED), (False, Decision.GO_ON)])
def test_a_program_skips_by_updating_the_scaler_without_a_step(fell, decision):
    assert after(*SCALED_BACKWARD).handle(ScalerUpdated(lambda: fell)) is decision


@pytest.mark.parametrize(
    "events", [[*SCALED_BACKWARD, *update()], [ScalerSeen()], [*SCALED_BACKWARD, *update(), BACKWARD]]
)
def test_the_scale_is_read_only_while_a_scaled_step_is_open(events):
    assert after(*events).handle(ScalerUpdated(never_asked)) is Decision.GO_ON


@pytest.mark.parametrize("events", [[BACKWARD], SCALED_BACKWARD, [*STEP_OF_TWO, BACKWARD]])
@pytest.mark.parametrize(("overflowed", "decision"), [(True, Decision.SKIPPED), (False, Decision.GO_ON)])
def test_a_program_skips_by_clearing_gradients_that_overflowed(events, overflowed, decision):
    assert after(*events).handle(GradientsCleared(lambda: overflowed)) is decision


@pytest.mark.parametrize(
    "events",
    [STEP, [BACKWARD, OptimizerCalled()], [*STEP_OF_TWO, *SCALED_BACKWARD]],
    ids=["after the step", "in a closure", "left over from another optimizer"],
)
def test_gradients_are_read_only_where_clearing_them_could_be_a_skip(events):
    assert after(*events).handle(GradientsCleared(never_asked)) is Decision.GO_ON


@pytest.mark.parametrize(
    ("events", "skipped", "decision"),
    [([BACKWARD], True, Decision.SKIPPED), ([BACKWARD], False, Decision.GO_ON), ([], True, Decision.GO_ON)],
)
def test_a_hand_written_scaler_reports_its_skips(events, skipped, decision):
    assert after(*events).handle(ScaleReported(skipped)) is decision


def test_a_scale_that_is_reported_after_a_step_describes_that_step_once():
    tracker = after(*STEP)
    assert [tracker.handle(ScaleReported(False)) for _ in range(2)] == [Decision.OF_LAST_STEP, Decision.GO_ON]


def test_a_step_that_has_its_scale_takes_no_other():
    assert after(BACKWARD, ScaleReported(False), *update()).handle(ScaleReported(False)) is Decision.GO_ON
