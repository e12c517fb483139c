"""`intended:` excuses only a difference that is there."""

import pytest
from made_up import evidence, healthy

from convcheck.core.causes import CAUSES, traits
from convcheck.judge.intent import verify_intent
from convcheck.trace.events import Inputs


def checked(run):
    result = verify_intent(evidence(run, intended=["data"]))
    return set(result.intended), result.banded_steps


@pytest.mark.parametrize("cause", [name for name in CAUSES if traits(name).costs_bands])
def test_a_difference_that_is_not_there_excuses_nothing(cause):
    assert verify_intent(evidence(healthy(), intended=[cause])).intended == set()


def test_other_targets_show_in_the_loss():
    assert checked(healthy().multiply("loss", 2, since=5).multiply("gradients", 1.3, since=5)) == ({"data"}, 4)


def test_one_factor_in_the_loss_and_the_gradients_is_not_other_targets():
    assert checked(healthy().multiply("loss", 2, since=5).multiply("gradients", 2, since=5)) == (set(), 0)


def labelled(run, other_since=99):
    for record in run.records:
        record.targets = {"class labels": Inputs(rows=64, sketch=[64, 1000 + (record.step >= other_since)])}
    return run


def with_labels(run):
    result = verify_intent(evidence(run, reference=labelled(healthy()), intended=["data"]))
    return set(result.intended), result.banded_steps


def test_targets_that_agree_excuse_no_other_loss():
    other_loss = healthy().multiply("loss", 2, since=5).multiply("gradients", 1.3, since=5)
    assert with_labels(other_loss) == ({"data"}, 4)
    assert with_labels(labelled(other_loss)) == (set(), 0)


def test_targets_that_differ_are_dated():
    assert with_labels(labelled(healthy(), other_since=8)) == ({"data"}, 7)
