"""How a run chooses its own last step. tests/cli/test_launches.py has the real runs."""

from types import SimpleNamespace

import pytest

from convcheck.observe.run_length import RunLength
from convcheck.observe.steps import StepTracker
from convcheck.trace.events import Step
from convcheck.trace.run_plan import LengthPlan, RunPlan


@pytest.fixture
def last_step(monkeypatch, tmp_path):
    """Return a function that gives a run's last step, from the durations of its steps and their fields."""

    def run(seconds, plan, steps=40, fields=lambda step: {}):
        clock = iter(sum(seconds[:at]) for at in range(1, len(seconds) + 1))
        monkeypatch.setattr("convcheck.observe.run_length.time", SimpleNamespace(monotonic=lambda: next(clock)))
        tracker, trace = StepTracker(steps), SimpleNamespace(folder=tmp_path)
        observer = SimpleNamespace(run_plan=RunPlan(steps, length=plan), tracker=tracker, trace=trace, notify=print)
        length = RunLength(observer)
        for step in range(1, len(seconds) + 1):
            length.update_recorded(Step(step=step, **fields(step)))
        return tracker.last_step

    return run


@pytest.mark.parametrize(
    ("seconds", "dtype", "may_force_fp16", "steps"),
    [
        (0.1, "float16", False, 40),
        (1, "bfloat16", False, 20),
        (9, "bfloat16", True, 10),
        (9, "float16", False, 20),
        (9, "float32", True, 20),
        (9, "float32", False, 10),
    ],
)
def test_slow_programs_get_fewer_steps_but_enough_for_a_loss_scale(last_step, seconds, dtype, may_force_fp16, steps):
    with_probes = [30, 20, 20, seconds, 20]
    assert last_step(with_probes, LengthPlan(True, may_force_fp16), fields=lambda _: {"compute": {dtype: 1}}) == steps


def test_given_steps_are_kept(last_step):
    assert last_step([9] * 6, LengthPlan(may_shorten=False), steps=30) == 30


def test_all_ranks_take_the_first_choice(last_step):
    assert [last_step([seconds] * 5, LengthPlan(may_shorten=True)) for seconds in (0.51, 0.49)] == [20, 20]


@pytest.mark.parametrize(("skips", "loss", "steps"), [(6, 1.0, 8), (7, 1.0, 8 + 13), (7, float("nan"), 8)])
def test_a_run_goes_on_while_its_loss_scale_comes_down(last_step, skips, loss, steps):
    def fields(step):
        return {"skipped": step <= skips, "loss": loss, "scale": 2.0 ** (20 - step)}

    assert last_step([1] * 8, LengthPlan(may_shorten=False), steps=8, fields=fields) == steps
