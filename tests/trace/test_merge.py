import math
from copy import deepcopy
from dataclasses import replace

import pytest
from made_up import INPUTS, headroom, healthy, healthy_ranks, shard

from convcheck.trace.events import Headroom
from convcheck.trace.merge import merged


def test_a_single_rank_is_its_own_whole():
    run = healthy()
    assert merged([run]) is run


@pytest.mark.parametrize("world", [2, 4])
def test_data_parallel_ranks_give_what_one_process_would(world):
    ranks = healthy_ranks(world)
    before = deepcopy(ranks)
    for ours, alone in zip(merged(ranks).records, healthy().records, strict=True):
        assert ours.loss == pytest.approx(alone.loss)
        assert (ours.data, ours.gradients, ours.updates) == (alone.data, alone.gradients, alone.updates)
    assert ranks == before


@pytest.mark.parametrize("part", ["gradients", "updates", "weights"])
def test_shards_add_up_and_the_first_rank_speaks_for_a_replicated_tensor(part):
    ranks = healthy_ranks()
    for run, norm in zip(ranks, (3.0, 4.0), strict=True):
        shard(run, "head.weight", f"half {run.rank}")
        setattr(run.at(1), part, {"head.weight": norm, "head.bias": norm})
    assert getattr(merged(ranks).steps[0], part) == {"head.weight": 5.0, "head.bias": 3.0}


@pytest.mark.parametrize("empty", [0, 1])
def test_any_rank_may_hold_none_of_a_sharded_tensor(empty):
    ranks = healthy_ranks()
    for run in ranks:
        shard(run, "head.bias", "none" if run.rank == empty else "all")
    del ranks[empty].at(1).gradients["head.bias"]
    assert merged(ranks).steps[0].gradients["head.bias"] == 0.5


def test_a_shard_that_several_ranks_hold_counts_once():
    ranks = healthy_ranks(4)
    for run in ranks:
        shard(run, "head.bias", f"half {run.rank % 2}").at(1).gradients["head.bias"] = 3.0 + run.rank % 2
    assert merged(ranks).steps[0].gradients["head.bias"] == 5.0


def test_the_directions_of_shards_are_weighed_by_their_norms():
    ranks = healthy_ranks()
    for run, norm, direction in zip(ranks, (3.0, 4.0), ([1.0, 0.0], [0.5, 1.0]), strict=True):
        step = shard(run, "head.bias", f"half {run.rank}").at(1)
        step.gradients["head.bias"], step.gradient_directions["head.bias"] = norm, direction
    assert merged(ranks).steps[0].gradient_directions["head.bias"] == pytest.approx([1.0, 0.8])


def test_a_gradient_that_is_still_to_be_summed_over_ranks_has_the_norm_of_the_sum():
    ranks = healthy_ranks()
    for run, addend in zip(ranks, ([5.0, 1.0], [-2.0, 3.0]), strict=True):
        run.at(1).addends = {"head.bias": addend}
    assert merged(ranks).steps[0].gradients["head.bias"] == 5.0


def test_ranks_of_one_data_group_count_once():
    first, second = healthy_ranks()
    ranks = [first, replace(deepcopy(first), rank=1), replace(second, rank=2)]
    step = merged(ranks).steps[0]
    assert (step.loss, step.data[INPUTS].rows) == (pytest.approx(2.0), 64)


def test_the_loss_is_that_of_the_ranks_that_have_one():
    ranks = healthy_ranks()
    ranks[0].at(1).loss = ranks[0].at(2).loss = ranks[1].at(2).loss = None
    assert [step.loss for step in merged(ranks).steps[:2]] == [ranks[1].at(1).loss, None]


def test_a_nan_on_any_rank_shows():
    ranks = healthy_ranks()
    ranks[1].at(1).loss = math.nan
    assert math.isnan(merged(ranks).steps[0].loss)


def test_a_rank_that_ends_early_counts_as_far_as_it_got():
    ranks = healthy_ranks()
    del ranks[1].records[5:]
    steps = merged(ranks).steps
    assert [step.data[INPUTS].rows for step in steps] == [64] * 5 + [32] * 15
    assert steps[5].loss == ranks[0].at(6).loss


def test_the_run_ends_where_its_first_rank_does():
    ranks = healthy_ranks()
    del ranks[0].records[5:]
    assert len(merged(ranks).steps) == 5


def test_work_is_that_of_an_average_rank():
    ranks = healthy_ranks()
    ranks[0].at(1).compute, ranks[1].at(1).compute = {"float32": 10.0}, {"float32": 6.0, "float16": 4.0}
    assert merged(ranks).steps[0].compute == {"float32": 8.0, "float16": 2.0}


def test_a_metric_is_the_mean_over_the_ranks_that_log_it():
    ranks = healthy_ranks()
    ranks[0].metrics, ranks[1].metrics = {"a": {2: 1.0}}, {"a": {1: 5.0, 2: 3.0}, "b": {1: 7.0}}
    assert merged(ranks).metrics == {"a": {1: 5.0, 2: 2.0}, "b": {1: 7.0}}


def test_probes_and_random_draws_of_every_rank_are_kept():
    ranks = healthy_ranks()
    ranks[1].with_probes(headroom(3)).drew_random = True
    assert (merged(ranks).probed(Headroom), merged(ranks).drew_random) == ([headroom(3)], True)
