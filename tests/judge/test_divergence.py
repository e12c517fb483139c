"""The search for the first divergence, on made-up flows. tests/judge/experiments/test_flow_reruns.py has real ones."""

import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
from made_up import evidence, healthy
from made_up_investigations import investigation

from convcheck.core.causes import Basis
from convcheck.core.findings import found
from convcheck.judge.checks.gradient_scale import LOOK_FOR_A_FACTOR
from convcheck.judge.diagnosis import UNKNOWN_TARGETS, Diagnosis, _Entry
from convcheck.judge.divergence.landmarks import Runs, find_first_difference
from convcheck.judge.divergence.origin import find_origin
from convcheck.judge.divergence.wording import Divergence, with_divergence
from convcheck.judge.experiments.divergence import DifferenceInFp32, FirstDivergence, Pair, RoundingOrBug
from convcheck.trace.flow_events import Flow, Landmark, Result, Sketch
from convcheck.trace.shadow_events import Place

STEP = [
    # The name of the value, its module, its stage, the values that it reads, and the landmark that it is.
    ("weights", None, "forward", [], ("weights", "first.weight")),
    ("mask", None, "forward", [], None),
    ("batch", None, "forward", [], ("input", "Model")),
    ("hidden", "first", "forward", ["batch", "weights"], ("output", "first")),
    ("attended", "block", "forward", ["hidden", "mask"], None),
    ("logits", "block.head", "forward", ["attended"], ("output", "block.head")),
    ("loss", None, "forward", ["logits"], ("loss", "")),
    ("d_attended", "block.head", "backward", ["loss"], None),
    ("d_hidden", "block", "backward", ["d_attended", "attended"], None),
    ("d_weights", "first", "backward", ["d_hidden", "batch"], None),
    ("clipped", None, "after backward", ["d_weights"], ("gradient", "first.weight")),
    ("stepped", None, "update", ["clipped", "weights"], ("update", "first.weight")),
]


def direction(name):
    vector = np.random.default_rng(zlib.crc32(name.encode())).normal(size=16)
    return vector / np.linalg.norm(vector)


def run(wrong=None, size=0.1, code=STEP, step=1, only=None, tracked=None):
    """Make a run in which `wrong` and everything that is computed from it are off by `size`."""
    results, landmarks, index, spoiled = [], [], {}, {wrong}
    trace = healthy(steps=step)
    for name, module, stage, inputs, landmark in code:
        if spoiled & set(inputs) and only is None:
            spoiled.add(name)
        vector = direction(name) + size * (name in spoiled or name in (only or ())) * direction(f"{name} error")
        sketch = Sketch(elements=16, projections=list(vector), sums=[vector.sum(), abs(vector).sum(), vector @ vector])
        place = Place(operator="aten.mul", phase="forward", module=module, source=f"train.py:{name}")
        index[name], reads = len(results), [index[x] for x in inputs]
        count = (tracked or {}).get(name, 1)
        results.append(Result(place=place, stage=stage, sketch=sketch, inputs=reads, tracked=count))
        if landmark:
            landmarks.append(Landmark(role=landmark[0], name=landmark[1], sketch=sketch, producer=index[name]))
    trace.at(step).gradients["first.weight"] = results[index["clipped"]].sketch.sums[2] ** 0.5
    trace.at(step).loss *= 1 + size * ("loss" in spoiled)
    return trace.with_probes(Flow(step=step, landmarks=landmarks, results=results))


def diverge(case, reference=None, twin=None, step=1):
    reference = reference or run(step=step)
    runs = Runs([case], [reference], [[twin or reference]], roundoff=1e-5)
    difference = find_first_difference(runs, range(1, step + 1))
    return difference and Divergence(difference, find_origin(runs, difference), in_fp32=True)


def with_step(code, before, row):
    """Insert a value that the value `before` reads too."""
    at = [x[0] for x in code].index(before)
    name, module, stage, inputs, landmark = code[at]
    return [*code[:at], row, (name, module, stage, [*inputs, row[0]], landmark), *code[at + 1 :]]


@pytest.mark.parametrize(
    ("wrong", "phase", "where"),
    [
        ("weights", "weights", "first.weight"),
        ("batch", "input", "Model"),
        ("hidden", "output", "first"),
        ("mask", "output", "block.head"),
        ("attended", "output", "block"),
        ("loss", "loss", None),
        ("d_hidden", "backward", "block"),
        ("clipped", "after backward", "first.weight"),
        ("stepped", "update", "first.weight"),
    ],
)
def test_a_difference_is_found_where_it_begins(wrong, phase, where):
    first = diverge(run(wrong))
    assert (first.phase, first.where, first.source) == (phase, where, f"train.py:{wrong}")
    assert first.difference.size == pytest.approx(0.1)


def test_rounding_explains_five_times_the_distance_of_a_twin():
    twin = run("batch", 0.01, step=7)
    assert diverge(run("hidden", 0.045, step=7), twin=twin, step=7) is None
    difference = diverge(run("hidden", 0.055, step=7), twin=twin, step=7).difference
    assert (difference.step, difference.explained) == (7, pytest.approx(0.05))


def test_rounding_explains_a_few_roundoffs_where_a_twin_has_no_error():
    assert diverge(run("hidden", 3e-5)) is None
    assert diverge(run("hidden", 5e-5)).where == "first"


def test_an_output_that_does_not_reach_the_gradients_is_no_divergence():
    assert diverge(run(only=["hidden"])) is None
    assert diverge(run(only=["hidden", "stepped"])).phase == "update"


def test_other_code_for_the_same_value_is_not_blamed():
    unfused = with_step(STEP, "attended", ("scores", "block", "forward", ["hidden"], None))
    saved = [(*x[:3], [*x[3], "scores"], x[4]) if x[0] == "d_hidden" else x for x in unfused]
    assert diverge(run(code=saved)) is None
    assert diverge(run("logits", code=saved)).source == "train.py:logits"
    assert diverge(run("d_attended", code=saved)).source == "train.py:d_attended"


def test_code_that_the_case_leaves_out_is_named():
    reference = run(code=with_step(STEP, "attended", ("documents", None, "forward", ["batch"], None)))
    first = diverge(run("attended"), reference)
    assert (first.origin.is_omitted, first.where, first.source) == (True, "block", "train.py:documents")


def test_no_line_is_given_for_a_change_that_no_operator_made():
    first = diverge(run().multiply("gradients", 2))
    assert (first.phase, first.source, first.difference.size) == ("gradient", None, pytest.approx(1))


def test_a_factor_that_the_optimizer_removes_from_a_gradient_is_no_difference():
    case = run()
    gradient = next(x for x in case.probed(Flow)[0].landmarks if x.role == "gradient").sketch
    gradient.projections, gradient.sums[2] = [128 * x for x in gradient.projections], 128**2 * gradient.sums[2]
    assert diverge(case) is None


def test_runs_with_no_parameter_in_common_cannot_agree():
    other = [(*x[:4], x[4] and (x[4][0], f"other.{x[4][1]}")) for x in STEP]
    assert Runs([run()], [run()], [], 1e-5).share_parameters
    assert not Runs([run(code=other)], [run()], [], 1e-5).share_parameters


def placed(cause, case, remedy="Compare the code.", remark="A remark.", trace=None):
    symptom = found(cause, 3, "head.weight", "It turned.", remedy).with_remarks(remark)
    return with_divergence(symptom, diverge(case), evidence(trace or healthy()))


def result_of(trace, name):
    return next(x for x in trace.probed(Flow)[0].results if x.place.source == f"train.py:{name}")


def moved(trace, name, **changes):
    result = result_of(trace, name)
    result.place = replace(result.place, **changes)
    return trace


def test_the_symptom_after_a_divergence_is_the_signal_that_is_charted():
    trace = healthy().turn("gradient", 0.3, only=["first.weight"]).turn("gradient", 0.04, only=["head.bias"])
    seen = placed("gradient-direction", run("attended"), trace=trace).seen
    assert "first.weight has cosine similarity 0.955" in seen and "It turned." not in seen


def test_a_guess_that_the_divergence_rules_out_is_dropped():
    assert "Compare the code." in placed("data", run("batch")).remedy
    assert "Compare the code." not in placed("data", moved(run("batch"), "batch", operator="aten.clamp")).remedy
    assert LOOK_FOR_A_FACTOR not in placed("gradient-scale", run("clipped"), remedy=LOOK_FOR_A_FACTOR).message
    assert UNKNOWN_TARGETS in placed("curve", run("loss"), remark=UNKNOWN_TARGETS).message
    assert UNKNOWN_TARGETS not in placed("curve", run("attended"), remark=UNKNOWN_TARGETS).message


def test_other_code_is_blamed_as_a_whole():
    assert "begins at that line" not in placed("curve", run("attended")).remedy
    assert "begins at that line" in placed("curve", moved(run("attended"), "attended", operator="aten.bmm")).remedy


def test_a_custom_backward_is_named():
    case = run("d_hidden")
    result_of(case, "d_hidden").function = "Silu"
    finding = placed("gradient-direction", case)
    assert "forward pass agrees" in finding.seen and "Silu.backward" in finding.remedy


def test_other_code_is_named_by_its_arithmetic_and_not_by_a_transpose():
    reference = run(code=with_step(STEP, "attended", ("keys", "block", "forward", ["hidden"], None)))
    moved(reference, "keys", operator="aten.transpose", source="train.py:attended")
    origin = diverge(moved(run("attended"), "attended", operator="aten.attention"), reference).origin
    assert (origin.own.place.operator, origin.expected.place.operator) == ("aten.attention", "aten.mul")


def test_a_symptom_takes_the_step_the_module_and_the_line_of_the_divergence():
    finding = placed("gradient-direction", run("attended"))
    assert (finding.cause, finding.step, finding.where, finding.source) == ("curve", 1, "block", "train.py:attended")
    assert finding.message.splitlines() == [finding.seen, finding.remedy, "A remark."]
    assert all(x in finding.seen for x in ("block.head", "10%", "0.004%", "step 3", "It turned."))


def test_an_inferred_cause_keeps_its_step_and_its_remedy():
    finding = placed("gradient-scale", run("clipped"))
    assert (finding.cause, finding.step, finding.source) == ("gradient-scale", 3, "train.py:clipped")
    assert finding.remedy.endswith("Compare the code.")


def test_a_gradient_scale_that_follows_an_earlier_difference_in_the_forward_pass_is_only_its_effect():
    finding = placed("gradient-scale", run("attended"))
    assert (finding.cause, finding.step, finding.source) == ("curve", 1, "train.py:attended")
    assert "Compare the code." not in finding.message


def test_a_detach_is_suggested_only_where_a_gradient_was_seen_to_stop():
    assert "detach" not in placed("gradient-direction", run("d_hidden")).message
    finding = placed("gradient-direction", run("d_hidden", tracked={"attended": 0}))
    assert (finding.cause, finding.source) == ("gradient-direction", "train.py:attended")
    assert "detach" in finding.remedy


def coarse(case):
    for result in case.probed(Flow)[0].results:
        result.is_coarse = True
    return case


def causes_after(experiment, subject, case_in_fp32, monkeypatch):
    first = diverge(case_in_fp32)
    monkeypatch.setattr(Pair, "compare_in_fp32", lambda self, step: (first is None, first))
    subject.run_experiments([experiment])
    return [(x.cause, x.source) for x in subject.diagnosis.failures]


@pytest.mark.parametrize(
    ("case_in_fp32", "is_asked", "failures"),
    [
        (run("hidden", 3e-4), True, [("curve", "train.py:hidden")]),
        (run("hidden", 3e-4), None, []),
        (run(), True, []),
        (coarse(run("hidden", 3e-4)), True, []),
        (run("weights", 3e-4), True, []),
    ],
)
def test_a_difference_inside_the_bands_fails_unless_it_may_be_rounding(case_in_fp32, is_asked, failures, monkeypatch):
    subject = investigation(evidence(healthy("bf16")), compare_in_fp32=is_asked)
    assert causes_after(DifferenceInFp32(), subject, case_in_fp32, monkeypatch) == failures


def test_a_difference_inside_the_bands_can_be_accepted_as_its_remedy_says(monkeypatch):
    subject = investigation(evidence(healthy("bf16")), compare_in_fp32=True)
    causes_after(DifferenceInFp32(), subject, moved(run("hidden", 3e-4), "hidden", source="train.py:7"), monkeypatch)
    acceptance = re.search("--accept (.*?)`", subject.diagnosis.failures[0].remedy)[1]
    findings = subject.diagnosis.accepting((acceptance,)).findings
    assert [(x.cause, x.severity, x.accepted) for x in findings] == [("curve", "warning", "curve@train.py:7")]
    assert subject.diagnosis.accepting(("curve@train.py:8",)).failures


@pytest.mark.parametrize(
    ("case_in_fp32", "lead"),
    [
        (run("hidden"), ("curve", "train.py:hidden")),
        (run("hidden", 1e-3), ("precision-loss", "train.py:9")),
        (coarse(run("hidden")), ("precision-loss", "train.py:9")),
        (run(), ("precision-loss", "train.py:9")),
    ],
)
def test_mild_rounding_is_not_blamed_for_a_departure_that_remains_in_fp32(case_in_fp32, lead, monkeypatch):
    subject = investigation(evidence(healthy("bf16")))
    suspect = _Entry(found("precision-loss", 1, None, "It rounds.", None, source="train.py:9"), Basis.INFERRED, True)
    subject.diagnosis = Diagnosis([suspect, _Entry(found("curve", 1, None, "It left.", None), Basis.SYMPTOM, True)], [])
    failures = causes_after(RoundingOrBug(), subject, case_in_fp32, monkeypatch)
    assert (failures[0], len(failures)) == (lead, 2)


def led_by(*causes):
    subject = investigation(evidence(healthy("bf16")))
    subject.diagnosis = Diagnosis(
        [_Entry(found(x, 2, None, "It left.", None), Basis.SYMPTOM, True) for x in causes], []
    )
    return subject


@pytest.mark.parametrize(("other", "source"), [("curve", "train.py:hidden"), ("settings", None)])
def test_an_unstable_recipe_is_placed_unless_a_setting_explains_it(other, source, monkeypatch):
    failures = causes_after(FirstDivergence(), led_by("recipe-unstable", other), run("hidden"), monkeypatch)
    assert failures[0] == ("recipe-unstable", source)


def test_rounding_that_forcing_did_not_undo_is_not_taken_for_the_divergence(monkeypatch):
    monkeypatch.setattr(Pair, "compare_as_they_are", lambda self, step: diverge(run("d_hidden")))
    failures = causes_after(FirstDivergence(), led_by("curve"), coarse(run("hidden")), monkeypatch)
    assert failures == [("curve", "train.py:d_hidden")]
