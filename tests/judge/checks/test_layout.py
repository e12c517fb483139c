from made_up import healthy, healthy_ranks

from convcheck.judge.checks.distributed import explain_unreadable_layout


def test_replicas_can_be_read():
    assert explain_unreadable_layout(healthy_ranks(), healthy()) is None


def test_stages_of_a_pipeline_cannot():
    ranks = healthy_ranks()
    del ranks[1].models[0].tensors["first.bias"]
    assert "only one of ranks 0 and 1 has first.bias" in explain_unreadable_layout(ranks)


def test_pieces_that_were_cut_by_hand_cannot_though_a_smaller_model_can():
    ranks = healthy_ranks()
    for run in ranks:
        run.tensor("head.weight").shape = [128, 256]
    assert explain_unreadable_layout(ranks, healthy()) is None
    ranks[1].tensor("head.weight").start = [1.0, 2.0]
    assert "different pieces of head.weight" in explain_unreadable_layout(ranks, healthy())
