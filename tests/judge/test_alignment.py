from dataclasses import replace
from types import SimpleNamespace

import pytest
from made_up import TENSORS, baseline, evidence, healthy
from made_up_investigations import investigation

from convcheck.judge.alignment import aligned
from convcheck.judge.evidence import Purpose
from convcheck.judge.jobs import UNCHANGED
from convcheck.trace.events import BY_HAND, Clip, Masters


def in_reference_terms(run):
    (trace,) = aligned([run], baseline())
    return trace


def test_a_healthy_run_is_left_alone():
    assert in_reference_terms(healthy()) == healthy()


@pytest.mark.parametrize(("start", "renamed"), [([100.0, 9.0], True), ([100.0, -9.0], False)])
def test_a_renamed_tensor_is_matched_by_its_initial_values(start, renamed):
    run = healthy()
    run.models[0].tensors["net.bias"] = replace(run.models[0].tensors.pop("head.bias"), start=start)
    run.at(1).gradients["net.bias"] = run.at(1).gradients.pop("head.bias")
    trace = in_reference_terms(run.with_probes(Masters(step=1, apart={"net.bias": 0.0})))
    assert (list(trace.tensors) == TENSORS, list(trace.steps[0].gradients) == TENSORS) == (renamed, renamed)
    assert list(trace.probed(Masters)[-1].apart) == ["head.bias" if renamed else "net.bias"]


@pytest.mark.parametrize(("renamed", "matched"), [(["first.bias", "head.bias"], 4), (["head.bias"], 2)])
def test_tensors_that_start_alike_are_matched_by_order_only_if_none_is_left_over(renamed, matched):
    reference, run = healthy(), healthy()
    for name in ("first.bias", "head.bias"):
        reference.tensor(name).start = [0.0, 0.0]
        del run.models[0].tensors[name]
    run.models[0].tensors |= {f"net.{name}": reference.tensor(name) for name in renamed}
    (trace,) = aligned([run], baseline(reference))
    assert len(trace.tensors.keys() & reference.tensors.keys()) == matched


def test_a_probe_rerun_gets_the_reference_names_too(monkeypatch):
    run, judged = healthy().with_probes(Masters(step=1, apart={"net.bias": 0.0})), investigation(evidence(healthy()))
    run.models[0].tensors["net.bias"] = run.models[0].tensors.pop("head.bias")
    monkeypatch.setattr(judged, "run", lambda *_: SimpleNamespace(ranks=[run], folder=None))
    monkeypatch.setattr("convcheck.judge.investigation.find_run_error", lambda _: None)
    (trace,) = judged.rerun(Purpose.PROBES, UNCHANGED).ranks
    assert list(trace.probed(Masters)[0].apart) == ["head.bias"]


@pytest.mark.parametrize(
    ("factor", "on_loss", "scale"), [(8, 8, None), (9, 9, 9), (64, 64 * 1.49, 64), (64, 64 * 1.51, None)]
)
def test_a_large_factor_on_the_loss_is_a_scale_that_was_not_reported(factor, on_loss, scale):
    run = healthy().multiply("loss", on_loss)
    for record in run.records:
        record.loss_factor = factor
    first = in_reference_terms(run).steps[0]
    assert (first.scale, first.loss) == (scale, pytest.approx(2 * on_loss / (scale or 1)))


@pytest.mark.parametrize(("on_gradients", "loss"), [(1, 2.0), (4, 8.0)])
def test_micro_batches_may_be_averaged_after_backward(on_gradients, loss):
    run = healthy().multiply("loss", 4).multiply("gradients", on_gradients)
    run.at(1).backwards = 4
    assert in_reference_terms(run).steps[0].loss == loss


def scaled_in_place(size, factor):
    """A run whose gradients are `size` times a healthy run's, after a hand-written update multiplied by `factor`."""
    run = healthy().multiply("gradients", abs(size))
    for record in run.records:
        record.gradient_factor = factor
        record.gradient_directions = {
            k: [x * size / abs(size) for x in v] for k, v in record.gradient_directions.items()
        }
    return run


@pytest.mark.parametrize(
    ("case", "reference", "size"),
    [
        ((0.1, 0.1), (1, None), 1),  # by the learning rate, in one run or in the other
        ((1, None), (0.1, 0.1), 0.1),
        ((-0.1, -0.1), (0.1, 0.1), 0.1),
        ((1, 1 / 1024), (1, None), 1),  # by the inverse of a loss scale, which leaves the true gradient
        ((0.1, 0.1), (0.1, None), 0.1),  # an older baseline has no factor
        ((0.2, 0.1), (1, None), 2),  # a gradient that is really twice too large stays so
        ((0.1, None), (1, None), 0.1),
    ],
)
def test_gradients_that_are_scaled_in_place_get_the_references_unit(case, reference, size):
    (trace,) = aligned([scaled_in_place(*case)], baseline(scaled_in_place(*reference)))
    assert trace.steps[4].gradients == pytest.approx(dict.fromkeys(TENSORS, 0.5 * size))
    assert trace.steps[0].gradient_directions == healthy().at(1).gradient_directions


@pytest.mark.parametrize(
    ("optimizer", "updates", "size"), [(BY_HAND, 1, 1), (BY_HAND, 1.3, 1), (BY_HAND, 1024, 1024), ("AdamW", 1, 1024)]
)
def test_scaled_gradients_are_converted_only_if_a_hand_written_update_unscales_them(optimizer, updates, size):
    run = healthy("fp16").multiply("gradients", 1024).multiply("updates", updates)
    run.models[0].optimizer_class = optimizer
    assert in_reference_terms(run).steps[4].gradients == pytest.approx(dict.fromkeys(TENSORS, 0.5 * size))


@pytest.mark.parametrize(("unclipped", "loss"), [(2.0, 2.0), (8.0, 8.0)])
def test_clipping_does_not_disguise_a_summed_loss_as_another_unit(unclipped, loss):
    reference, run = healthy(), healthy().multiply("loss", 4)
    for expected, record in zip(reference.records, run.records, strict=True):
        expected.clips = [Clip(kind="2-norm", limit=1.0, norm=2.0)]
        record.clips, record.backwards = [Clip(kind="2-norm", limit=1.0, norm=unclipped)], 4
    assert aligned([run], baseline(reference))[0].steps[0].loss == loss
