"""Which steps of a watched job are sampled, on a made-up clock."""

import pytest

from convcheck.observe.watching.schedule import Schedule


def simulate(steps, every=None, cost=10.0, gap=lambda step: 0.0, skipped=0):
    """Return the last step of each sample. A step takes one second, and a sample adds `cost` seconds."""
    now, step, ends = 0.0, 0, []
    schedule = Schedule(every, lambda: now)
    while step < steps:
        if sample := schedule.sample_after(step):
            step, now = sample[-1], now + len(sample) + cost
            schedule.count_sample(step, len(sample) + cost)
            schedule.count_results(sum(x > skipped for x in sample), list(map(gap, sample)))
            ends.append(step)
        else:
            step, now = step + 1, now + 1
    return ends


@pytest.mark.parametrize("cost", [1.0, 10.0, 70.0])
def test_samples_take_up_to_a_hundredth_of_a_long_run(cost):
    late = [x for x in simulate(100_000, cost=cost) if x > 1024]
    assert 0.0045 < cost * len(late) / 100_000 <= 0.01


def test_a_short_job_is_sampled_after_its_first_steps_whatever_that_costs():
    assert simulate(2000, cost=1000) == [2, 4, 64, 256, 1024]


def test_a_given_interval_is_kept():
    assert simulate(100, every=25, gap=lambda step: 1.0) == [2, 4, 25, 50, 75, 100]


def test_the_early_samples_wait_for_the_loss_scale_to_settle():
    assert simulate(60, skipped=5) == [2, 4, 8, 16]


def test_a_gap_is_followed_up_once_until_it_has_doubled():
    ends = simulate(2000, cost=1000, gap=lambda step: 0.001 if step < 60 else 0.004 if step < 1000 else 0.009)
    assert ends == [2, 4, *range(64, 80, 2), 128, 256, 512, *range(1024, 1040, 2)]


def test_a_gap_that_grows_without_end_gets_a_bounded_number_of_follow_ups():
    assert len(simulate(50_000, gap=lambda step: 1e-3 * 1.0002**step)) <= len(simulate(50_000)) + 7 * 7 + 16
