import math
from dataclasses import replace

import pytest
from made_up import evidence, healthy, healthy_ranks, shard, summary, the_finding

from convcheck.judge.checks.distributed import check_ranks, explain_unreadable_layout
from convcheck.trace.events import Clip

DUPLICATE = [("duplicate-data", 1, "rank 1", "failure")]


def findings(ranks):
    return summary(check_ranks(evidence(*ranks)))


@pytest.mark.parametrize("world", [1, 2, 4])
def test_healthy(world):
    assert findings(healthy_ranks(world, precision="fp16", skipped=[3])) == []


@pytest.mark.parametrize(
    ("part", "remedy"), [("weights", "broadcast"), ("gradients", "DDP wrapper"), ("updates", "optimizer's settings")]
)
def test_norms_must_agree_but_for_the_order_of_their_sums(part, remedy):
    ranks = healthy_ranks()
    ranks[1].multiply(part, 1 + 0.9e-6, since=4, only=["head.bias"])
    assert findings(ranks) == []
    ranks[1].multiply(part, 1 + 0.2e-6, since=4, only=["head.bias"])
    assert findings(ranks) == [("rank-divergence", 4, "head.bias", "failure")]
    assert remedy in the_finding(check_ranks(evidence(*ranks))).remedy


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("skipped", True, "skipped on rank 1"),
        ("scale", 512.0, "512 on rank 1"),
        ("clips", [Clip(kind="2-norm", limit=1.0)], "clipped"),
        ("digests", {"weights": "other"}, "final weights"),
    ],
)
def test_ranks_must_act_alike(field, value, words):
    ranks = healthy_ranks(precision="fp16")
    setattr(ranks[1].at(20), field, value)
    assert findings(ranks) == [("rank-divergence", 20, "rank 1", "failure")]
    assert words in the_finding(check_ranks(evidence(*ranks))).seen


def test_the_rank_that_diverges_first_is_named():
    ranks = healthy_ranks(4)
    ranks[1].at(9).skipped = ranks[3].at(4).skipped = True
    assert findings(ranks) == [("rank-divergence", 4, "rank 3", "failure")]


def test_skipped_steps_and_values_that_are_not_finite_say_nothing():
    ranks = healthy_ranks(skipped=[3])
    ranks[1].multiply("weights", 2, since=3, until=3).multiply("gradients", math.nan, since=9)
    assert findings(ranks) == []


def test_shards_may_differ_while_replicated_tensors_may_not():
    ranks = healthy_ranks()
    for run in ranks:
        shard(run, "head.weight", f"half {run.rank}")
    ranks[1].multiply("weights", 2, only=["head.weight"]).at(20).digests = {"weights": "other"}
    assert findings(ranks) == []
    ranks[1].multiply("weights", 2, only=["head.bias"])
    assert findings(ranks) == [("rank-divergence", 1, "head.bias", "failure")]


def test_ranks_that_hold_the_same_shard_must_agree_on_it():
    ranks = [shard(run, "head.weight", f"half {run.rank % 2}") for run in healthy_ranks(4)]
    for run in ranks[1::2]:
        run.multiply("weights", 2, only=["head.weight"])
    assert findings(ranks) == []
    ranks[3].multiply("weights", 2, since=5, only=["head.weight"])
    assert findings(ranks) == [("rank-divergence", 5, "head.weight", "failure")]


@pytest.mark.parametrize(("norm", "expected"), [(1.005, []), (1.02, [("clipping", 3, None, "failure")])])
def test_shards_must_be_clipped_by_one_norm(norm, expected):
    ranks = [shard(run, "head.weight", f"half {run.rank}") for run in healthy_ranks()]
    for run, met in zip(ranks, (1.0, norm), strict=True):
        run.at(3).clips = [Clip(kind="2-norm", limit=0.5, norm=met)]
    assert findings(ranks) == expected


def sharing(field, steps=20, until=20):
    ranks = healthy_ranks(steps=steps)
    for ours, theirs in zip(ranks[0].records[:until], ranks[1].records, strict=False):
        setattr(theirs, field, getattr(ours, field))
    return ranks


@pytest.mark.parametrize("field", ["loss", "data"])
def test_ranks_with_the_same_losses_or_inputs_at_every_step(field):
    assert findings(sharing(field)) == DUPLICATE
    assert findings(sharing(field, until=19)) == []


def test_one_step_is_too_few_to_tell():
    assert findings(sharing("loss", steps=1)) == []
    assert findings(sharing("loss", steps=2)) == DUPLICATE


def test_an_input_that_never_changes_says_nothing():
    ranks = healthy_ranks()
    for record in ranks[0].records + ranks[1].records:
        record.data = ranks[0].at(1).data
    assert findings(ranks) == []


def test_ranks_of_one_data_group_share_their_batch():
    assert findings([replace(run, data_group=0) for run in sharing("data")]) == []


def test_replicas_can_be_read():
    assert explain_unreadable_layout(healthy_ranks(), healthy()) is None


def test_stages_of_a_pipeline_cannot():
    ranks = healthy_ranks()
    del ranks[1].models[0].tensors["first.bias"]
    reason = explain_unreadable_layout(ranks)
    assert "ranks 0 and 1" in reason and "first.bias" in reason


def test_pieces_that_were_cut_by_hand_cannot_though_a_smaller_model_can():
    ranks = healthy_ranks()
    for run in ranks:
        run.tensor("head.weight").shape = [128, 256]
    assert explain_unreadable_layout(ranks, healthy()) is None
    ranks[1].tensor("head.weight").start = [1.0, 2.0]
    assert "different pieces of head.weight" in explain_unreadable_layout(ranks, healthy())


def test_a_constant_loss_is_no_sign_of_duplicate_data():
    ranks = healthy_ranks(2)
    for record in (x for rank in ranks for x in rank.records):
        record.loss = math.log(10)
    assert findings(ranks) == []
