"""These tests share their runs with test_local_lane.py."""

import re

import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.rounding import check_lost_updates
from convcheck.trace.shadow_events import LostChange


def verdicts(events):
    return list(check_lost_updates(evidence(healthy().with_probes(*events))))


@pytest.mark.parametrize(
    ("words", "code", "step", "role", "tensor"),
    [
        ("bf16 angles indices state average", "square.mul_", 2, "state", r"square of \w+\.\w+"),
        ("bf16 angles indices state average", "average[name] = ", 1, "other", r"\w+\.\w+"),
        ("bf16 outer average in_two_parts", "mul_(0.99)", 1, "other", r"\w+\.\w+"),
        ("bf16 stall nearest", "p.add_(change)", 1, "weights", r"\w+\.\w+"),
    ],
)
def test_the_line_whose_update_rounds_away_is_blamed(shadow_run, source_of, words, code, step, role, tensor):
    changes = [x for x in shadow_run(words).probed(LostChange) if x.place.source == source_of(code)]
    found = verdicts(changes)
    assert [(x[0], x[1], x[3]) for x in summary(found)] == [("lost-updates", step, "failure")]
    assert the_finding(found).source == source_of(code)
    worst = max(changes, key=lambda x: x.lost)
    assert worst.role == role and worst.lost > 0.5 and re.fullmatch(tensor, worst.tensor)


@pytest.mark.parametrize("words", ["fp16 masked", "bf16 unseen kahan", "bf16 dither", "bf16 masters"])
def test_fp32_weights_kahan_summation_stochastic_rounding_and_masters_lose_nothing(shadow_run, words):
    assert verdicts(shadow_run(words).probes) == []
