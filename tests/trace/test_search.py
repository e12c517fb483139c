import random

import pytest

from convcheck.trace.search import SearchPlan, Trial, advance, needs_same_batch

LAYERS = [f"layer{at}" for at in range(500)]


def search(figure_of, narrow=LAYERS, wide=("model",), measure="floor"):
    """Run the search as the observer does, and return its answer and its trials."""
    plan, trials = SearchPlan(measure, 0.5, 1, list(narrow), list(wide)), []
    while not (due := advance(plan, trials)).is_answer:
        trials.append(Trial(places=due.places, figure=figure_of(set(due.places))))
    return sorted(due.places), trials


def needing(*places):
    return lambda kept: float("model" not in kept and not kept >= set(places))


def test_the_likeliest_candidate_costs_two_trials():
    places, trials = search(needing("layer0"))
    assert (places, [x.places for x in trials]) == (["layer0"], [[], ["layer0"]])


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_any_few_of_500_layers_are_found_by_bisection(count):
    for seed in range(3):
        needed = random.Random(seed).sample(LAYERS, count)
        places, trials = search(needing(*needed))
        assert places == sorted(needed) and len(trials) <= 17 * count


def test_costs_that_add_up_are_kept_only_as_far_as_the_limit_needs():
    costs = {"layer0": 5, "layer1": 0.4, "layer2": 0.3}
    assert search(lambda kept: sum(x for name, x in costs.items() if name not in kept))[0] == ["layer0", "layer1"]


def test_a_block_replaces_many_layers():
    def figure_of(kept):
        return 0 if "block" in kept else needing(*LAYERS[:8])(kept)

    assert search(figure_of, wide=["other", "block", "model"])[0] == ["block"]


@pytest.mark.parametrize(("figure", "most_trials"), [(0, 1), (1, 8)])
def test_there_is_no_answer_if_the_finding_does_not_recur_or_never_goes(figure, most_trials):
    places, trials = search(lambda kept: figure)
    assert places == [] and len(trials) <= most_trials


def test_a_batch_that_happens_not_to_overflow_does_not_clear_a_place():
    spared = iter([False] * 3 + [True, True, False] * 100)
    places, _ = search(lambda kept: not next(spared) and "layer7" not in kept, measure="non-finite")
    assert places == ["layer7"]


@pytest.mark.parametrize(("figures", "is_rare"), [([1, 1, 1], False), ([1, 1, 0], True), ([0], False)])
def test_an_overflow_that_spares_some_batches_is_tried_on_its_own_batch(figures, is_rare):
    trials = [Trial(places=[], figure=x) for x in figures]
    assert needs_same_batch(SearchPlan("non-finite", 0, 1), trials) == is_rare
