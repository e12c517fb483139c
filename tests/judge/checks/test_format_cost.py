from dataclasses import replace

import pytest
from chosen_experiments import only_experiments
from made_up import baseline, evidence, healthy, healthy_ranks, rerun, summary, the_finding
from made_up_investigations import investigation
from made_up_shadows import loss_in_fp32, rounding_cost, with_gap

from convcheck.baseline.bands import spreads
from convcheck.baseline.model import ReferenceGap
from convcheck.judge.checks import format_cost
from convcheck.judge.checks.format_cost import check_final_loss, loss_gaps, worse_final_losses
from convcheck.judge.evidence import Purpose
from convcheck.judge.experiments.twins import ConfirmDeparture, FinalLoss
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case
from convcheck.trace.events import FORCED_AMP
from convcheck.trace.signals import signals_of

FAILS, SUSPECT, WARNS = ([("precision-loss", 13, "head", kind)] for kind in ("failure", "suspect", "warning"))


def judge_gap(*arguments, **options):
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


def test_the_floor_and_the_costs_are_means_over_the_steps_that_measured_them():
    samples = [loss_in_fp32(step, 0.3) for step in (16, 17, 18, 19)]
    samples[1] = replace(loss_in_fp32(17, 0.7), floor=None, costs=[])
    (gap,) = loss_gaps(evidence(healthy("bf16").with_probes(*samples)))
    assert (gap.gap.count, gap.floor.count) == (4, 3)
    assert (gap.gap.mean, gap.floor.mean, gap.costs[0].floor) == pytest.approx((0.4, 0.3, 0.3))


def test_the_limit_is_a_share_of_the_loss():
    assert judge_gap(0.021) == FAILS
    assert judge_gap(0.019) == WARNS
    assert judge_gap(0.021, in_fp32=1.1) == WARNS
    assert judge_gap(0.25, max_loss_gap=0.3) == WARNS
    assert judge_gap(0.25, max_loss_gap=6) == []


@pytest.mark.parametrize(("in_reference", "severity"), [(0.25, "shared"), (0.13, "shared"), (0.12, "failure")])
def test_a_gap_that_the_reference_has_too_does_not_fail(in_reference, severity):
    made = with_gap(0.25)
    shared = replace(made.baseline, precision="bf16", loss_gaps=[ReferenceGap(0, in_reference, in_reference)])
    assert summary(format_cost.check_loss_gap(replace(made, baseline=shared)))[0][-1] == severity


def test_a_gap_that_is_chance_or_negative_is_no_finding():
    assert judge_gap(0.05, floor=0, noise=0.1) == []
    assert judge_gap(-0.027, floor=-0.01, noise=0.01) == []


def test_a_gap_with_no_curvature_behind_it_fails_only_if_it_is_large():
    assert judge_gap(0.05, floor=0) == SUSPECT
    assert judge_gap(0.07, floor=0) == FAILS


def test_a_floor_is_given_though_noise_hides_the_gap():
    assert judge_gap(-0.04, floor=0.28, noise=0.2) == SUSPECT
    assert "floor of about 0.28" in the_finding(format_cost.check_loss_gap(with_gap(-0.04, floor=0.28, noise=0.2))).seen


def test_a_small_floor_warns_only_under_a_loss_that_can_fall_to_it():
    assert judge_gap(0.0011) == WARNS
    assert judge_gap(0.0009) == []
    assert judge_gap(0.0011, run=with_losses(lambda _: 1.0)) == WARNS
    assert judge_gap(0.0011, run=with_losses(lambda _: 1.0), reference=with_losses(lambda _: 1.0)) == []
    assert judge_gap(0.009, is_cross_entropy=True) == []
    assert judge_gap(0.011, is_cross_entropy=True) == WARNS


def test_a_loss_that_has_fallen_ten_thousandfold_does_not_fail():
    assert judge_gap(0.5, run=with_losses(lambda step: 1 + 1e4 / step**8)) == WARNS
    assert judge_gap(0.5, run=with_losses(lambda step: 1 + 1e3 / step**8)) == FAILS


def test_a_signed_loss_has_no_share_and_is_measured_by_its_range():
    through_zero = with_losses(lambda step: 1.7 - step / 10)
    assert loss_gaps(with_gap(0.001, in_fp32=1e-4, run=through_zero))[0].share is None
    assert judge_gap(0.001, in_fp32=1e-4, run=through_zero) == []
    assert judge_gap(0.05, in_fp32=1e-4, run=through_zero) == FAILS
    of_a_policy = with_losses(lambda step: 0.01 * (-1) ** step)
    assert judge_gap(0.05, in_fp32=1e-4, run=of_a_policy, reference=of_a_policy) == SUSPECT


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


def test_a_cost_in_a_models_own_line_is_mended_there_and_not_in_the_whole_model():
    remedy = the_finding(format_cost.check_loss_gap(with_gap(0.1, costs=[rounding_cost(0.1, "Model")]))).remedy
    assert "train.py:12" in remedy and "Model" not in remedy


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
    assert judge_gap(0.1, run=run) == FAILS
    assert judge_gap(0.1, run=run, costs=[replace(rounding_cost(0.1), has_matmul=False)]) == SUSPECT


def test_what_was_not_measured_is_not_checked():
    def unchecked(precision, *probes):
        seen = evidence(healthy(precision), reruns=[rerun(Purpose.PROBES, healthy(precision).with_probes(*probes))])
        return summary(format_cost.check_loss_gap(seen))

    assert unchecked("fp32") == []
    assert unchecked("bf16") == unchecked("tf32") == [("loss-gap", "not checked")]
    assert unchecked("bf16", loss_in_fp32(2, 5.0)) == [("loss-gap", "not checked")]
    assert judge_gap(0.0, restarts=["c10d.allreduce_"]) == [("loss-gap before c10d.allreduce_", "not checked")]
    assert judge_gap(0.0, evicted=True) == [("part of loss-gap", "not checked")]


@pytest.mark.parametrize(
    ("task", "words", "module", "line"),
    [
        ("energy", "bf16", "2", "mse_loss(net(x)"),
        ("poisson", "", "4", "return net(x)"),  # convcheck applies bf16 from outside
        ("language drifted", "bf16", "head", "self.head(embedded)"),
    ],
)
def test_a_program_that_bf16_ruins_fails_at_the_layer_that_costs_most(judge_quickly, task, words, module, line):
    result = judge_quickly(
        f"python coarse.py {task} {words}", f"python coarse.py {task}", steps=40, force_amp=not words
    )
    assert [(x.cause, x.severity, x.where) for x in result.findings] == [("precision-loss", "failure", module)]
    assert result.loss_gap_share > 0.02 and 0 < result.loss_gap_error < result.loss_gap / 2
    assert result.loss_gap_steps == list(range(33, 41))
    assert line in result.findings[0].source_text


def test_the_same_program_passes_without_a_warning_once_that_layer_is_in_fp32(judge_quickly):
    result = judge_quickly(
        "python coarse.py language drifted mended bf16", "python coarse.py language drifted", steps=40
    )
    assert result.outcome == "passed"
    assert "precision-loss" not in [x.cause for x in result.findings]
    assert abs(result.loss_gap_share) < 0.001


def test_a_case_may_accept_its_gap(judge_quickly):
    result = judge_quickly("python coarse.py energy bf16", "python coarse.py energy", steps=40, max_loss_gap="1000%")
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", ["precision-loss"])
    assert result.loss_gap == pytest.approx(1 / 3, rel=0.2)


ENDS_WORSE = [("precision-loss", None, None, "failure")]


def ending_at(factor, precision="bf16"):
    return healthy(precision).multiply("loss", factor, since=11)


def with_twins(case, twins, exact=(), reference=None, reruns=(), **options):
    """With bands that are centred on those twins, as a baseline's are."""
    stored = baseline(reference)
    spread = spreads(stored.signals, [signals_of([x], 20) for x in twins])
    made = [*(rerun(Purpose.TWIN, x) for x in twins), *(rerun(Purpose.FP32_TWIN, x) for x in exact), *reruns]
    return evidence(
        case, baseline=replace(stored, spreads=dict.fromkeys(stored.spreads, spread)), reruns=made, **options
    )


def judge_endings(case, twins, exact, **options):
    return summary(
        check_final_loss(
            with_twins(ending_at(case), list(map(ending_at, twins)), list(map(ending_at, exact)), **options)
        )
    )


def test_the_finding_gives_the_levels():
    finding = the_finding(
        check_final_loss(with_twins(ending_at(3), [ending_at(2), ending_at(4)], [ending_at(1), ending_at(1.5)]))
    )
    assert all(x in finding.seen for x in ("steps 16 to 20", "2.52 against 0.838", "1.68 to 3.35"))
    assert finding.expected == "0.838 to 1.26"


@pytest.mark.parametrize(("gap", "place"), [(0.019, ("head", "train.py:12")), (1e-5, (None, None))])
def test_a_worse_final_loss_takes_its_place_from_a_loss_gap_that_stands_out(gap, place):
    known = with_twins(ending_at(3), [ending_at(2)] * 2, [ending_at(1)], reruns=with_gap(gap).reruns)
    finding = the_finding(check_final_loss(known))
    assert (finding.where, finding.source) == place


@pytest.mark.parametrize(("factor", "expected"), [(1.09, []), (1.11, ENDS_WORSE)])
def test_a_tenth_above_fp32_is_clearly_worse(factor, expected):
    assert judge_endings(factor, [2, 2], [1]) == judge_endings(2, [factor, 2], [1]) == expected


@pytest.mark.parametrize(("limit", "expected"), [(0.49, ENDS_WORSE), (0.51, [])])
def test_a_user_may_accept_more(limit, expected):
    assert judge_endings(1.5, [1.6, 2], [1], max_loss_gap=limit) == expected


@pytest.mark.parametrize(("unlucky", "expected"), [(1.89, ENDS_WORSE), (1.91, [])])
def test_one_fp32_twin_that_ends_as_high_shows_a_lucky_reference(unlucky, expected):
    assert judge_endings(2, [2, 3], [1, unlucky]) == expected


def test_a_spike_is_no_worse_ending():
    spiking = healthy("bf16").multiply("loss", 9, since=18)
    assert summary(check_final_loss(with_twins(spiking, [spiking] * 2, [healthy()]))) == []


def test_the_comparison_is_with_a_replay_of_the_skipped_steps():
    assert judge_endings(2, [2, 2], [1], reruns=[rerun(Purpose.REPLAY, ending_at(2))]) == []


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"must_learn": False}, {"intended": ["data"]}])
def test_where_a_higher_loss_says_nothing_of_a_format(options):
    assert judge_endings(2, [2, 2], [1], **options) == []


def falling(first, last, raised=0.0):
    run = healthy("bf16")
    for record in run.records:
        record.loss = first + (last - first) * min(record.step // 5, 3) / 3 + raised * (record.step > 10)
    return run


@pytest.mark.parametrize(
    ("first", "last", "raised", "expected"), [(1, -1, 0.19, []), (1, -1, 0.21, ENDS_WORSE), (-0.01, -0.01, 0.5, [])]
)
def test_a_signed_loss_is_held_to_a_tenth_of_its_fall(first, last, raised, expected):
    run, reference = falling(first, last, raised), falling(first, last)
    assert summary(check_final_loss(with_twins(run, [run] * 4, [reference], reference))) == expected


@pytest.mark.parametrize(("floor", "expected", "notes"), [(1.1e-4, ENDS_WORSE, 0), (0.9e-4, [], 1)])
def test_a_loss_that_has_fallen_ten_thousandfold_gets_only_a_note(floor, expected, notes):
    run, reference = falling(1, floor), falling(1, 1e-7)
    known = with_twins(run, [run] * 4, [reference], reference)
    assert summary(check_final_loss(known)) == expected
    assert sum("9e-05, against 1e-07" in x.text for x in notes_on(Case(name="x"), known)) == notes


def test_a_twin_that_does_not_finish_is_no_pass_and_no_failure():
    assert judge_endings(2, [2, 2], [1], reruns=[rerun(Purpose.TWIN, problem="It timed out.")]) == [
        ("final loss", "due")
    ]


@pytest.mark.parametrize(
    ("case", "twins", "intended", "is_needed"),
    [(2, 2, [], True), (1, 2, [], False), (2, 1, [], False), (2, 2, ["precision-loss"], False)],
)
def test_fp32_twins_are_made_only_where_they_can_change_the_verdict(case, twins, intended, is_needed):
    known = replace(with_twins(ending_at(case), [ending_at(twins)] * 2, intended=intended), reruns=())
    assert FinalLoss().is_needed(investigation(known)) is is_needed


def test_a_case_that_leaves_twins_which_end_as_fp32_does_is_left_to_the_bands():
    assert list(worse_final_losses(with_twins(ending_at(5), [ending_at(0.9), ending_at(1.1)]))) == []


LINE_SEARCH = """
import sys, torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
x = torch.linspace(-1, 1, 32)[:, None].requires_grad_()
optimizer = torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")
def closure():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in sys.argv):
        u = net(x).float()
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    loss = (curvature + 10 * (3 * x).sin()).square().mean() + u[0].square().sum()
    loss.backward()
    return loss
for _ in range(30):
    optimizer.step(closure)
"""


@only_experiments(FinalLoss, ConfirmDeparture)
def test_a_line_search_that_stalls_on_rounding_fails(lab, fewer_twins):
    (lab.programs / "line_search.py").write_text(LINE_SEARCH)
    result = lab.judge("python line_search.py bf16", "python line_search.py", {"steps": 12})
    assert (result.cause, result.notes_of("chance")) == ("precision-loss", [])
    assert "ends worse" in result.findings[0].message
