from dataclasses import replace

import pytest
from made_up import evidence, healthy, healthy_ranks, rerun, summary, the_finding
from made_up_shadows import loss_in_fp32, rounding_cost, with_gap

from convcheck.judge.checks import format_cost
from convcheck.judge.checks.format_cost import loss_gaps
from convcheck.judge.evidence import Purpose
from convcheck.judge.verdict import judge
from convcheck.trace.events import FORCED_AMP

FAILS, SUSPECT, WARNS = ([("precision-loss", 13, "head", kind)] for kind in ("failure", "suspect", "warning"))


def said(*arguments, **options):
    return summary(format_cost.check_loss_gap(with_gap(*arguments, **options)))


def with_losses(loss_at):
    run = healthy("bf16")
    for record in run.records:
        record.loss = loss_at(record.step)
    return run


def test_a_gap_above_the_limit_fails_with_its_place_and_size():
    finding = the_finding(format_cost.check_loss_gap(with_gap(0.25, in_fp32=1.0)))
    assert (finding.cause, finding.severity, finding.where) == ("precision-loss", "failure", "head")
    assert finding.source == "train.py:12"
    assert "0.25" in finding.seen and "25%" in finding.seen
    assert "head" in finding.remedy and "autocast" in finding.remedy


def test_the_limit_is_a_share_of_the_loss():
    assert said(0.021) == FAILS
    assert said(0.019) == WARNS
    assert said(0.021, in_fp32=1.1) == WARNS
    assert said(0.25, max_loss_gap=0.3) == WARNS
    assert said(0.25, max_loss_gap=6) == []


def test_a_gap_that_is_chance_or_negative_is_no_finding():
    assert said(0.05, floor=0, noise=0.1) == []
    assert said(-0.027, floor=-0.01, noise=0.01) == []


def test_a_gap_with_no_curvature_behind_it_fails_only_if_it_is_large():
    assert said(0.05, floor=0) == SUSPECT
    assert said(0.07, floor=0) == FAILS


def test_a_floor_is_given_though_noise_hides_the_gap():
    assert said(-0.04, floor=0.28, noise=0.2) == SUSPECT
    assert "floor of about 0.28" in the_finding(format_cost.check_loss_gap(with_gap(-0.04, floor=0.28, noise=0.2))).seen


def test_a_small_floor_warns_only_under_a_loss_that_can_fall_to_it():
    assert said(0.0011) == WARNS
    assert said(0.0009) == []
    assert said(0.0011, run=with_losses(lambda _: 1.0)) == WARNS
    assert said(0.0011, run=with_losses(lambda _: 1.0), reference=with_losses(lambda _: 1.0)) == []
    assert said(0.009, is_cross_entropy=True) == []
    assert said(0.011, is_cross_entropy=True) == WARNS


def test_a_loss_that_has_fallen_ten_thousandfold_does_not_fail():
    assert said(0.5, run=with_losses(lambda step: 1 + 1e4 / step**8)) == WARNS
    assert said(0.5, run=with_losses(lambda step: 1 + 1e3 / step**8)) == FAILS


def test_a_signed_loss_has_no_share_and_is_measured_by_its_range():
    through_zero = with_losses(lambda step: 1.7 - step / 10)
    assert loss_gaps(with_gap(0.001, in_fp32=1e-4, run=through_zero))[0].share is None
    assert said(0.001, in_fp32=1e-4, run=through_zero) == []
    assert said(0.05, in_fp32=1e-4, run=through_zero) == FAILS
    of_a_policy = with_losses(lambda step: 0.01 * (-1) ** step)
    assert said(0.05, in_fp32=1e-4, run=of_a_policy, reference=of_a_policy) == SUSPECT


def test_the_gap_is_a_mean_over_ranks_without_the_loss_scale_or_overflows():
    ranks = healthy_ranks(precision="fp16", skipped=[14])
    probed = [
        run.with_probes(*(loss_in_fp32(step, gap * step, scale=run.at(step).scale) for step in (13, 14, 15)))
        for run, gap in zip(healthy_ranks(precision="fp16", skipped=[14]), (0.01, 0.03), strict=True)
    ]
    (gap,) = loss_gaps(evidence(*ranks, reruns=[rerun(Purpose.PROBES, *probed)]))
    assert gap.steps == [13, 15]
    assert (gap.gap.mean, gap.gap.error, gap.share) == pytest.approx((0.28, 0.02, 0.28))
    assert gap.costs[0].gap == pytest.approx(0.28)


def test_places_are_named_until_most_of_the_cost_is_accounted_for():
    costs = [rounding_cost(gap, module) for gap, module in ((0.01, "norm"), (0.06, "head"), (0.03, "stem"))]
    finding = the_finding(format_cost.check_loss_gap(with_gap(0.1, costs=costs)))
    assert finding.where == "head"
    assert "60%" in finding.seen and "stem" in finding.remedy and "norm" not in finding.message


def test_the_remedy_fits_fp8_and_half_precision_weights():
    in_fp8 = with_gap(0.1, costs=[replace(rounding_cost(0.1), dtype="float8_e4m3fn")])
    assert "out of fp8" in the_finding(format_cost.check_loss_gap(in_fp8)).remedy
    run = healthy("bf16")
    run.tensor("head.weight").dtype = "bfloat16"
    assert "fp32 weights" in the_finding(format_cost.check_loss_gap(with_gap(0.1, run=run))).remedy


def test_a_format_that_was_applied_from_outside_is_called_unsafe():
    run = healthy("bf16")
    run.records[-1].notes[FORCED_AMP] = "bf16"
    assert "bf16 is not safe" in the_finding(format_cost.check_loss_gap(with_gap(0.1, run=run))).seen


def test_a_compiled_case_fails_only_for_a_matmul():
    run = healthy("bf16")
    run.records[-1].notes["graphs"] = 1
    assert said(0.1, run=run) == FAILS
    assert said(0.1, run=run, costs=[replace(rounding_cost(0.1), has_matmul=False)]) == SUSPECT


def test_what_was_not_measured_is_not_checked():
    def unchecked(precision, *probes):
        seen = evidence(healthy(precision), reruns=[rerun(Purpose.PROBES, healthy(precision).with_probes(*probes))])
        return summary(format_cost.check_loss_gap(seen))

    assert unchecked("fp32") == []
    assert unchecked("bf16") == unchecked("tf32") == [("loss-gap", "not checked")]
    assert unchecked("bf16", loss_in_fp32(2, 5.0)) == [("loss-gap", "not checked")]
    assert said(0.0, restarts=["c10d.allreduce_"]) == [("loss-gap before c10d.allreduce_", "not checked")]
    assert said(0.0, evicted=True) == [("part of loss-gap", "not checked")]


def judged(lab, words, **case):
    """By the whole judge, but without bands. The reference is the same program in fp32."""
    reference = "python coarse.py " + words.replace(" bf16", "")
    baseline = lab.baseline(reference, [], steps=40, must_learn=False)
    case = {"name": "case", "command": f"python coarse.py {words}", "precision": "bf16", **case}
    jobs = lab.jobs(steps=40, must_learn=False, reference={"command": reference}, cases=[case])
    return judge(replace(jobs, quick=True), baseline, jobs.suite.cases[0])


@pytest.mark.parametrize(
    ("words", "module", "line"),
    [
        ("energy bf16", "2", "mse_loss(net(x)"),
        ("energy", "2", "mse_loss(net(x)"),
        ("poisson bf16", "4", "return net(x)"),
        ("poisson", "4", "return net(x)"),
        ("language drifted bf16", "head", "self.head(embedded)"),
    ],
)
def test_a_program_that_bf16_ruins_fails_at_the_layer_that_costs_most(lab, words, module, line):
    result = judged(lab, words, force_amp="bf16" not in words)
    assert [(x.cause, x.severity, x.where) for x in result.findings] == [("precision-loss", "failure", module)]
    assert result.loss_gap_share > 0.02 and 0 < result.loss_gap_error < result.loss_gap / 2
    assert result.loss_gap_steps == list(range(33, 41))
    file, number = result.findings[0].source.split(":")
    assert line in (lab.programs / file).read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize("words", ["classes bf16", "language bf16", "language drifted mended bf16"])
def test_a_program_that_bf16_costs_nothing_passes_without_a_warning(lab, words):
    result = judged(lab, words)
    assert result.outcome == "passed"
    assert "precision-loss" not in [x.cause for x in result.findings]
    assert abs(result.loss_gap_share) < 0.001


def test_a_case_may_accept_its_gap(lab):
    result = judged(lab, "energy bf16", max_loss_gap="1000%")
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", ["precision-loss"])
    assert result.loss_gap == pytest.approx(1 / 3, rel=0.2)
