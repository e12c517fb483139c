"""The step tracker, driven by words: `backward`, `scaler` (a GradScaler scales), `update`, `second` and `nan`."""

import pytest

from convcheck.observe.steps import MAX_BACKWARDS_PER_STEP, MAX_UPDATES_BY_OTHERS, StepTracker

STEP = "backward update "
STEP_OF_TWO = "backward update second "


def after(words, last_step=5, resumed_at=0):
    """Returns a tracker that has gone through all these calls without asking to stop."""
    tracker = StepTracker(last_step)
    tracker.done = resumed_at
    for word in words.split():
        if word == "backward":
            assert tracker.begin_backward() is None
        elif word == "scaler":
            tracker.use_grad_scaler()
        elif word == "log_scale":
            tracker.assign_manual_scale()
        else:
            index = {"update": 0, "nan": 0, "second": 1}[word]
            assert tracker.begin_update(index) is None
            tracker.end_update(index, is_finite=word != "nan")
    return tracker


def test_a_step_includes_all_backward_passes_before_its_update():
    tracker = after(STEP + "backward backward")
    assert (tracker.done, tracker.step, tracker.backwards) == (1, 2, 2)
    tracker.end_update(0, is_finite=True)
    assert (tracker.done, tracker.step, tracker.backwards) == (2, 3, 0)


def test_updates_of_other_optimizers_belong_to_the_first_optimizers_step():
    tracker = after(STEP_OF_TWO * 2 + "second")
    assert (tracker.done, tracker.records, tracker.step_of(0), tracker.step_of(1)) == (2, 5, 3, 2)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (STEP * 4, None),
        (STEP * 5, "done"),
        ("backward nan", "lost"),
        (STEP * 4 + "backward nan", "done"),
        ("backward " * MAX_BACKWARDS_PER_STEP, "no-optimizer"),
        ((STEP + "backward second " * (MAX_UPDATES_BY_OTHERS - 1)) * 2 + "backward second", "done"),
    ],
    ids=["before the last step", "after it", "after NaN", "after NaN in the last step", "no update", "a later stage"],
)
def test_why_the_run_stops_at_the_next_backward(words, reason):
    assert after(words).begin_backward() == reason


@pytest.mark.parametrize(("words", "last_step"), [(STEP_OF_TWO * 2 + STEP, 3), (STEP, 1)])
def test_a_second_optimizer_gets_its_turn_in_the_last_step(words, last_step):
    assert after(words + "backward second backward", last_step).begin_update(0) == "done"


def test_a_resumed_process_continues_the_count():
    tracker = after(STEP, resumed_at=4)
    assert (tracker.done, tracker.records, tracker.begin_backward()) == (5, 1, "done")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("scaler backward", True),
        ("scaler", False),
        ("scaler backward update", False),
        ("scaler backward update backward", False),
    ],
)
def test_a_scaler_update_can_be_a_skip_only_within_a_scaled_step(words, expected):
    assert after(words).may_skip_by_scaler_update is expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("backward", True),
        ("scaler backward", True),
        (STEP_OF_TWO + "backward", True),
        (STEP, False),
        (STEP_OF_TWO + "scaler backward", False),
    ],
)
def test_zero_grad_can_be_a_skip_only_of_this_steps_gradients(words, expected):
    assert after(words).may_skip_by_zero_grad is expected


def test_zero_grad_in_a_closure_is_not_a_skip():
    tracker = after("backward")
    tracker.depth += 1
    assert not tracker.may_skip_by_zero_grad


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "current"),
        (STEP + "backward", "current"),
        (STEP, "previous"),
        (STEP + "log_scale", "current"),
        ("backward log_scale update", "current"),
    ],
)
def test_a_scale_logged_after_an_update_describes_it_unless_it_has_one(words, expected):
    assert after(words).assign_manual_scale() == expected
