"""When the headroom probe runs. tests/judge/checks/test_scaling.py covers what it measures."""

import math

import torch

from convcheck.observe.listener import Backward
from convcheck.observe.probes.headroom import HeadroomProbe
from convcheck.observe.recording.pending import PendingStep
from convcheck.trace.watch import ProbePlan, Watch


def probed_steps(bad_steps):
    """Return the steps that are probed, each with whether it overflows. The loss of a bad step is NaN."""
    events, model = [], torch.nn.Linear(4, 1)
    probe = HeadroomProbe(Watch(10, probes=ProbePlan([1])), events.append)
    pending = PendingStep()
    pending.backwards, pending.compute["float16"] = 1, 1.0
    for step in range(1, 11):
        loss = model.weight.half().sum().float() * (math.nan if step in bad_steps else 1)
        probe.backward_begins(Backward(step, [loss], [None], pending))
    return [(x.step, x.overflows) for x in events]


def test_a_step_that_overflows_at_every_scale_is_followed_by_another_try():
    assert probed_steps({1}) == [(1, True), (2, False)]


def test_the_tries_grow_rarer_if_every_step_overflows():
    assert [step for step, _ in probed_steps(range(11))] == [1, 2, 4, 8]
