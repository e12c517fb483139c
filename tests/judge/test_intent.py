"""`intended:` excuses a difference only if the case really has it."""

import pytest
from made_up import evidence, healthy

from convcheck.core.causes import CAUSES, traits
from convcheck.judge.intent import verify_intent
from convcheck.trace.events import Inputs


def checked(run):
    result = verify_intent(evidence(run, intended=["data"]))
    return set(result.intended), result.banded_steps


@pytest.mark.parametrize("cause", [name for name in CAUSES if traits(name).invalidates_bands])
def test_an_intended_difference_that_is_absent_excuses_nothing(cause):
    assert verify_intent(evidence(healthy(), intended=[cause])).intended == set()


def test_different_targets_are_inferred_from_the_loss():
    assert checked(healthy().multiply("loss", 2, since=5).multiply("gradients", 1.3, since=5)) == ({"data"}, 4)


def test_a_common_factor_on_loss_and_gradients_is_not_taken_for_different_targets():
    assert checked(healthy().multiply("loss", 2, since=5).multiply("gradients", 2, since=5)) == (set(), 0)


def labelled(run, other_since=99):
    for record in run.records:
        record.targets = {"class labels": Inputs(rows=64, sketch=[64, 1000 + (record.step >= other_since)])}
    return run


def with_labels(run):
    result = verify_intent(evidence(run, reference=labelled(healthy()), intended=["data"]))
    return set(result.intended), result.banded_steps


def test_intended_data_do_not_excuse_a_different_loss_if_the_targets_match():
    other_loss = healthy().multiply("loss", 2, since=5).multiply("gradients", 1.3, since=5)
    assert with_labels(other_loss) == ({"data"}, 4)
    assert with_labels(labelled(other_loss)) == (set(), 0)


def test_the_bands_apply_until_the_targets_first_differ():
    assert with_labels(labelled(healthy(), other_since=8)) == ({"data"}, 7)
