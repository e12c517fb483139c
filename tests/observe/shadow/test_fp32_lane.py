"""Real runs of the shadow step's fp32 lane."""

from dataclasses import replace

import pytest
import torch
from made_up import evidence, healthy, rerun
from torch import nn

from convcheck.judge.checks.format_cost import loss_gaps
from convcheck.judge.evidence import Purpose
from convcheck.judge.jobs import UNPROBED, Variation
from convcheck.observe.dispatch_mode import OperatorMode
from convcheck.observe.shadow import store
from convcheck.observe.shadow.fp32_lane import _estimate_error
from convcheck.observe.shadow.step import Shadows
from convcheck.observe.wrapping import Probing
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import Unprobed
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import LossInFp32

LATE = Variation(steps=5, eager=True, probes=ProbePlan(shadow_steps=[1], gap_steps=[3, 4, 5]))
EARLY = Variation(steps=2, eager=True, probes=ProbePlan(shadow_steps=[1], gap_steps=[1, 2]))


def ranks_of(lab, variation=LATE, **keys):
    jobs = lab.jobs(**keys)
    run = jobs.rerun("shadow", jobs.suite.cases[0], variation)
    assert find_run_error(run) is None
    assert run.ranks[0].probed(Unprobed) == []
    return run.ranks


def program(lab, command, variation=LATE, **case):
    return ranks_of(lab, variation, reference={"command": "x"}, cases=[{"name": "x", "command": command, **case}])


def gaps(ranks):
    return loss_gaps(evidence(healthy(), reruns=[rerun(Purpose.PROBES, *ranks)]))


@pytest.mark.parametrize("words", ["assorted fp16 accumulate", "assorted bf16 half_weights", "slope bf16"])
def test_its_loss_is_that_of_an_fp32_copy_with_the_same_draws(lab, words):
    (trace,) = program(lab, f"python coarse.py {words} exact")
    (gap,) = gaps([trace])
    exact = sum(trace.metrics["exact"][step] for step in gap.steps) / 3
    assert (gap.steps, gap.restarts, gap.evicted) == ([3, 4, 5], [], False)
    assert gap.gap.mean + gap.in_fp32 == pytest.approx(sum(x.loss for x in trace.steps[2:]) / 3, rel=1e-6)
    assert gap.in_fp32 == pytest.approx(exact, rel=1e-6)
    assert gap.gap.error > 1e-5 * exact


def test_it_changes_no_bit_of_the_run(lab):
    def course(variation):
        (trace,) = program(lab, "python coarse.py assorted bf16", variation)
        return [(x.loss, x.gradients, x.weights, x.buffers) for x in trace.records]

    assert course(LATE) == course(replace(UNPROBED, steps=5))


def test_the_costs_of_the_source_lines_add_up_to_the_gap(lab):
    (gap,) = gaps(program(lab, "python coarse.py energy", precision="bf16", force_amp=True))
    assert sum(x.gap for x in gap.costs) == pytest.approx(gap.gap.mean, rel=0.01)
    # Rounding to a grid of 2 adds a variance of 2^2 / 12.
    assert gap.costs[0].floor == pytest.approx(1 / 3, rel=0.4)
    assert (gap.costs[0].place.module, gap.costs[0].place.operator) == ("2", "aten.addmm")


def test_each_optimizer_has_a_gap_of_its_own(lab):
    measured = gaps(program(lab, "python two_optimizers.py fp16"))
    assert {x.optimizer: x.steps for x in measured} == {0: [3, 4, 5], 1: [3, 4, 5]}


def test_it_follows_casts_to_fp8(lab):
    def floor(precision):
        keys = {"recipe": {"model": "transformer", "batch_size": 2}, "cases": [{"name": "x", "precision": precision}]}
        return gaps(ranks_of(lab, EARLY, steps=2, **keys))[0]

    in_fp8 = floor("fp8")
    assert in_fp8.costs[0].dtype == "float8_e4m3fn"
    assert in_fp8.floor.mean > 10 * floor("bf16").floor.mean > 0


@pytest.mark.slow
@pytest.mark.parametrize("shard", [None, "fsdp2"])
def test_each_rank_measures_its_own_batch(lab, shard):
    case = {"name": "x", "precision": "bf16", "ranks": 2, "shard": shard}
    ranks = ranks_of(
        lab, EARLY, steps=2, recipe={"model": "transformer", "batch_size": 4, "micro_batch": 2}, cases=[case]
    )
    for trace in ranks:
        samples = trace.probed(LossInFp32)
        assert [x.loss for x in samples] == pytest.approx([x.loss for x in trace.steps])
        assert all(0 < abs(x.loss - x.in_fp32) < 0.01 for x in samples)
    assert gaps(ranks)[0].restarts == (["fsdp.all_gather_copy_in"] if shard else [])


def test_beyond_the_memory_budget_the_oldest_shadows_go_and_the_last_layer_is_still_blamed(monkeypatch):
    monkeypatch.setattr(store.MemoryBudget, "max_bytes", 16 * 2**20)
    torch.manual_seed(0)
    net = nn.Sequential(*(x for _ in range(12) for x in (nn.Linear(64, 64), nn.Tanh())), nn.Linear(64, 1))
    nn.init.constant_(net[-1].bias, 500.0)
    net[-1].weight.data *= 100
    x = torch.randn(8192, 64)  # each layer's shadow has 2 MiB
    with torch.no_grad():
        target = net(x)
    shadows = Shadows()
    lane, budget = shadows.fp32_lane, shadows.budget
    shadows.local_lane.is_on, lane.is_on, shadows.sites.phase = False, True, "forward"
    with OperatorMode(shadows.run_operator):
        with torch.autocast("cpu", torch.bfloat16):
            loss = (net(x).float() - target).square().mean()
        held = budget.reserved + sum(entry.nbytes for each in budget.stores for entry in each.entries.values())
        lane.add_loss(loss, 1.0)
        shadows.sites.phase = "backward"
        loss.backward()
    (event,) = lane.collect_events(step=1, optimizer=0)
    assert 8 * 2**20 < held <= 16 * 2**20
    assert event.in_fp32 < 1e-6 and not event.evicted
    assert event.costs[0].floor == pytest.approx(event.loss, rel=0.05)


class Labelled(torch.Tensor):
    """Like fastai's and MONAI's tensors, this only passes its class on to the results of operators."""


def measure_one_step(kind=torch.Tensor, measures_floor=True):
    """Return the lane's event, and the model's weights whose gradients have a shadow."""
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(32, 8).as_subclass(kind)
    shadows = Shadows()
    lane = shadows.fp32_lane
    lane.is_on, lane.measures_floor, shadows.sites.phase = True, measures_floor, "forward"
    with OperatorMode(shadows.run_operator):
        with torch.autocast("cpu", torch.bfloat16):
            loss = net(x).float().square().mean()
        with Probing():
            lane.add_loss(loss, 1.0)
        shadows.sites.phase = "backward"
        loss.backward()
    (event,) = lane.collect_events(step=1, optimizer=0)
    assert (type(loss), event.restarts, shadows.failed_operators) == (kind, [], set())
    return event, [x for x in net.parameters() if lane._shadow_of(x.grad) is not None]


def test_a_subclass_that_keeps_its_own_values_has_the_same_gap_as_a_plain_tensor():
    (labelled, _), (plain, _) = measure_one_step(Labelled), measure_one_step()
    assert (labelled.loss, labelled.in_fp32, labelled.floor) == (plain.loss, plain.in_fp32, plain.floor)


def test_the_gap_is_the_same_without_its_floor():
    (whole, _), (short, _) = measure_one_step(), measure_one_step(measures_floor=False)
    assert whole.floor and whole.loss != whole.in_fp32
    assert short == replace(whole, floor=None, costs=[])


def test_the_gradients_of_weights_take_no_memory():
    assert measure_one_step()[1] == []


def test_an_error_that_the_sample_of_a_large_tensor_misses_is_still_found():
    exact = torch.ones(2**19)
    assert _estimate_error(exact.bfloat16(), exact) == 0
    exact[1] += 2**-10
    assert _estimate_error(exact.bfloat16(), exact) == pytest.approx(2**-10 / 2**9.5, rel=1e-3)
