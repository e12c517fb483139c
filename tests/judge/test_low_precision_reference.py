"""A reference that trains in half precision: like is compared with like, and fp32 decides which is more exact."""

from dataclasses import replace

import made_up
import pytest
from chosen_experiments import only_experiments
from made_up import away, evidence, healthy, summary
from made_up_verdicts import judge_made_up

from convcheck.baseline import store
from convcheck.baseline.model import ReferenceGap
from convcheck.judge.checks.clipping import check_clipping
from convcheck.judge.checks.optimizer import check_settings
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.experiments.closer_to_fp32 import CloserToFp32
from convcheck.judge.replay_plan import needs_replay
from convcheck.report import text
from convcheck.trace.events import Clip
from convcheck.trace.signals import GRADIENT, UPDATE


def baseline_of(reference, **fields):
    return replace(made_up.baseline(reference), precision=reference.precision, **fields)


def compare(case, reference, **fields):
    return evidence(case, baseline=baseline_of(reference, **fields))


@pytest.mark.parametrize(
    ("case", "reference", "twins"),
    [("bf16", "bf16", "bf16"), ("fp32", "bf16", "bf16"), ("fp16", "bf16", "bf16"), ("bf16", "fp16", "bf16")],
)
def test_the_less_precise_of_the_two_chooses_the_bands(case, reference, twins):
    baseline = baseline_of(healthy(reference))
    only_those = evidence(healthy(case), baseline=replace(baseline, spreads={twins: baseline.spreads[twins]}))
    assert only_those.has_twins and only_those.comparison.bands and not diagnose(only_those).failures


def test_a_baseline_stores_its_precision_and_its_own_faults():
    baseline = baseline_of(healthy("fp16", skipped=[1]), faults=["scale-rule"], loss_gaps=[ReferenceGap(0, 0.3, 0.2)])
    read = store.loads(store.dumps(baseline))
    assert (read.precision, read.faults, read.loss_gaps) == ("fp16", baseline.faults, baseline.loss_gaps)
    assert '"precision"' not in store.dumps(made_up.baseline())


@pytest.mark.parametrize(("faults", "severity"), [([], "failure"), (["gradient-underflow"], "warning")])
def test_a_fault_that_the_reference_has_too_is_a_warning(faults, severity):
    case = healthy("fp16").with_probes(made_up.headroom(tensors={"head.bias": [0.3, 0.001]}))
    findings = diagnose(compare(case, healthy("fp16"), faults=faults)).findings
    assert summary(findings) == [("gradient-underflow", 1, "head.bias", severity)]


def test_the_reference_s_faults_do_not_excuse_a_case_that_breaks_down():
    case = healthy("fp16")
    case.at(7).loss = float("nan")
    assert diagnose(compare(case, healthy("fp16"), faults=["non-finite"])).failures[0].cause == "non-finite"


@pytest.mark.parametrize(("skipped", "is_needed"), [([1, 2], False), ([1], True), ([], True), ([1, 2, 9], True)])
def test_only_other_skips_than_the_reference_s_need_a_replay(skipped, is_needed):
    assert needs_replay(compare(healthy("fp16", skipped=skipped), healthy("fp16", skipped=[1, 2]))) == is_needed


@pytest.mark.parametrize(("factor", "cause"), [(1, None), (2, "update-scale")])
def test_a_reference_that_skips_is_replayed_in_fp32(lab, factor, cause):
    def reference(run_plan):
        planned = [x.step for x in run_plan.interventions.replay if x.skipped]
        return healthy(skipped=planned) if run_plan.interventions.force_fp32 else healthy("fp16", skipped=[1, 2, 3])

    baseline = baseline_of(healthy("fp16", skipped=[1, 2, 3]))
    result = judge_made_up(lab, lambda _: healthy("fp16", skipped=[1]).multiply("updates", factor), reference, baseline)
    assert (result.cause, result.reason, result.steps) == (cause, None, 20)


def test_other_skips_cannot_be_judged_if_the_reference_has_no_fp32(lab):
    reference = healthy("fp16", skipped=[1, 2, 3])
    result = judge_made_up(lab, lambda _: healthy("fp16"), lambda _: reference, baseline_of(reference))
    assert result.outcome == "error" and "loss scale" in result.reason


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("skipped", [[], [1, 2], [1, 2, 3, 4]])
def test_a_schedule_is_compared_across_the_reference_s_skips(waits, skipped):
    def scheduled(run):
        for record in run.records:
            count = sum(x.step < record.step for x in (run.applied if waits else run.records))
            record.groups[0]["lr"] = 0.01 * 0.9**count
        return run

    made = compare(scheduled(healthy("fp16", skipped=skipped)), scheduled(healthy("fp16", skipped=[1, 2])))
    has_more_unused_rates = not waits and len(skipped) > 2
    assert [x[-1] for x in summary(check_settings(made))] == ["warning"] * has_more_unused_rates


def test_both_may_clip_scaled_gradients_by_a_scaled_limit():
    def clipped(run):
        for record in run.records:
            record.clips = [Clip(kind="2-norm", limit=record.scale, norm=record.scale, scaled=True)]
        return run

    assert not list(check_clipping(compare(clipped(healthy("fp16")), clipped(healthy("fp16", skipped=[1])))))


@pytest.mark.parametrize(("direction_spread", "is_banded"), [(0.01, True), (1.0, False)])
def test_a_gradient_that_is_rounding_noise_in_the_reference_has_no_band(direction_spread, is_banded):
    baseline = baseline_of(healthy("bf16").multiply("gradients", 1e-3, only=["first.bias"]))
    for name, sampled in baseline.early.items():
        if name.subject == "first.bias":
            sampled.spreads["bf16"] = [direction_spread] * len(sampled.steps)
    exact = healthy().multiply("gradients", 1e-7, only=["first.bias"]).multiply("updates", 0.9, only=["first.bias"])
    departed = {x.signal for x in evidence(exact, baseline=baseline).comparison.departures}
    assert ({GRADIENT.of("first.bias"), UPDATE.of("first.bias")} & departed == set()) != is_banded


def judge_by_errors(lab, case_error, reference_error, case_error_in_fp32=0):
    """Judge a bf16 case. The errors are those of one gradient against fp32, in the twins' standard deviations."""

    def program(error, error_in_fp32):
        def run(run_plan):
            in_fp32 = run_plan.interventions.force_fp32
            factor = away(error_in_fp32 if in_fp32 else error)
            trace = healthy("fp32" if in_fp32 else "bf16").multiply("gradients", factor, only=["head.bias"])
            trace.records[-1].digests = {"weights": str(factor)}
            return trace

        return run

    reference = program(reference_error, 0)
    stored = healthy("bf16").multiply("gradients", away(reference_error), only=["head.bias"])
    return judge_made_up(lab, program(case_error, case_error_in_fp32), reference, baseline_of(stored), precision="bf16")


@pytest.mark.parametrize(
    ("errors", "outcome", "note"),
    [
        ((2, -2), "passed", "about as close to fp32 as the reference, judged by the first gradient"),
        ((1, 4), "passed", "case is closer"),
        ((1, 60), "passed", "more than rounding explains, and is closer"),
        ((30, 90), "passed", "more than rounding explains, and is closer"),
        ((30, 90, 30), "failed", "case is closer"),
        ((60, 1), "failed", "reference is closer"),
    ],
)
def test_fp32_decides_between_a_more_exact_case_and_a_wrong_one(lab, errors, outcome, note):
    result = judge_by_errors(lab, *errors)
    assert (result.outcome, result.reference_precision) == (outcome, "bf16")
    assert note in result.notes_of("closer", "excused")[0]
    assert outcome == "failed" or "tracked fp32" not in text.conclude(result)


@pytest.mark.filterwarnings("ignore:The reference of suite trains in bf16")
@only_experiments(CloserToFp32)
def test_fp32_weights_pass_against_a_reference_that_loses_updates_in_bf16(lab, fewer_twins):
    reference, suite = "python mlp.py bf16 half_weights lr=0.001", {"steps": 6, "must_learn": False}
    result = lab.judge("python mlp.py bf16 lr=0.001", reference, suite)
    assert (result.outcome, result.reference_precision) == ("passed", "bf16"), result.findings
    assert result.band_used > 1 and result.notes_of("excused")
