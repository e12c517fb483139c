"""`intended:` excuses only a difference that is there."""

from made_up import evidence, healthy

from convcheck.core.causes import CAUSES, traits
from convcheck.judge import intent
from convcheck.trace.events import Inputs


def checked(run):
    result = intent.with_intent_checked(evidence(run, intended=["data"]))
    return set(result.intended), result.banded_steps


def test_each_cause_that_costs_the_bands_has_a_check():
    assert intent._CHECKS.keys() == {cause for cause in CAUSES if traits(cause).costs_bands}


def test_equal_data_excuse_nothing():
    assert checked(healthy()) == (set(), 0)


def test_other_targets_show_in_the_loss():
    assert checked(healthy().multiply("loss", 2, since=5).multiply("gradients", 1.3, since=5)) == ({"data"}, 4)


def test_one_factor_in_the_loss_and_the_gradients_is_not_other_targets():
    assert checked(healthy().multiply("loss", 2, since=5).multiply("gradients", 2, since=5)) == (set(), 0)


def labelled(run, other_since=99):
    for record in run.records:
        record.targets = {"class labels": Inputs(rows=64, sketch=[64, 1000 + (record.step >= other_since)])}
    return run


def with_labels(run):
    result = intent.with_intent_checked(evidence(run, reference=labelled(healthy()), intended=["data"]))
    return set(result.intended), result.banded_steps


def test_targets_that_agree_excuse_no_other_loss():
    other_loss = healthy().multiply("loss", 2, since=5).multiply("gradients", 1.3, since=5)
    assert with_labels(other_loss) == ({"data"}, 4)
    assert with_labels(labelled(other_loss)) == (set(), 0)


def test_targets_that_differ_are_dated():
    assert with_labels(labelled(healthy(), other_since=8)) == ({"data"}, 7)
