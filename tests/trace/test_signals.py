import math
from dataclasses import replace

import numpy as np
import pytest
from made_up import RUNNING_MEAN, healthy, healthy_ranks

from convcheck.trace.events import Clip
from convcheck.trace.signals import BUFFER, GRADIENT, LOSS, METRIC, RATIO, UNCLIPPED, UPDATE, Signal, signals_of


@pytest.mark.parametrize(
    ("signal", "stored", "family", "subject", "words"),
    [
        (LOSS.of_optimizer(0), "loss", LOSS, None, "the loss"),
        (LOSS.of_optimizer(1), "loss#2", LOSS, None, "the loss of optimizer 2"),
        (GRADIENT.of("fc.bias"), "gradient:fc.bias", GRADIENT, "fc.bias", "the gradient norm of fc.bias"),
        (UPDATE.of("model#2.fc"), "update:model#2.fc", UPDATE, "model#2.fc", "the update norm of model#2.fc"),
        (METRIC.of("val:top#1"), "metric:val:top#1", METRIC, "val:top#1", "val:top#1"),
        (RATIO, "update per gradient", RATIO, None, "the ratio of update norm to gradient norm"),
    ],
)
def test_a_key_is_the_name_that_baselines_store(signal, stored, family, subject, words):
    read = Signal(stored)
    assert (signal, read.family, read.subject, read.in_words) == (stored, family, subject, words)


def steps_of(series):
    return [int(at) + 1 for at in np.flatnonzero(~np.isnan(series))]


def test_the_whole_networks_norms_come_from_its_tensors():
    signals = signals_of([healthy()], 20)
    assert [signals[name][0] for name in (LOSS, GRADIENT, UPDATE, RATIO)] == pytest.approx([2.0, 1.0, 0.1, 0.1])
    assert signals[GRADIENT.of("head.bias")][0] == 0.5
    assert steps_of(signals[METRIC.of("held_out_loss")]) == [5, 10, 15, 20]


def test_a_skipped_step_has_only_its_loss_and_its_buffers():
    signals = signals_of([healthy("fp16", skipped=[1], batch_norm=True)], 20)
    assert {name for name, series in signals.items() if 1 in steps_of(series)} == {LOSS, BUFFER.of(RUNNING_MEAN)}


def test_a_value_that_is_not_finite_is_no_value():
    assert steps_of(signals_of([healthy().multiply("loss", math.inf, since=3)], 20)[LOSS]) == [1, 2]


def test_every_series_has_the_length_that_was_asked_for():
    run = healthy(steps=5)
    run.metrics["early"] = {0: 1.0}
    assert steps_of(signals_of([run], 8)[LOSS]) == [1, 2, 3, 4, 5]
    assert {len(series) for series in signals_of([run], 3).values()} == {3}
    assert METRIC.of("early") not in signals_of([run], 3)


def test_a_gradient_of_zero_has_no_ratio():
    assert RATIO not in signals_of([healthy().multiply("gradients", 0)], 20)


@pytest.mark.parametrize(("scaled", "norm"), [(False, 5120.0), (True, 5.0)])
def test_the_norm_that_clipping_met_is_unscaled(scaled, norm):
    run = healthy("fp16")
    run.at(1).clips = [Clip(kind="2-norm", limit=1, norm=1024.0 * x, scaled=scaled) for x in (3, 4)]
    assert signals_of([run], 20)[UNCLIPPED][0] == norm


def test_each_optimizer_has_its_signals_and_its_first_turn_in_a_step_counts():
    run = healthy(steps=1)
    run.records += [replace(run.at(1), optimizer=1, loss=x, gradients={"critic": x}) for x in (7.0, 9.0)]
    signals = signals_of([run], 1)
    assert [signals[name][0] for name in ("loss", "loss#2", "gradient#2", "gradient:critic")] == [2.0, 7.0, 7.0, 7.0]


def test_ranks_give_the_signals_of_one_process():
    ours, alone = signals_of(healthy_ranks(), 20), signals_of([healthy()], 20)
    assert list(ours) == list(alone)
    np.testing.assert_allclose(list(ours.values()), list(alone.values()))
