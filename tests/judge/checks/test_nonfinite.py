import math

import pytest
from made_up import RUNNING_MEAN, evidence, headroom, healthy, healthy_ranks, origin, rerun, summary, the_finding
from made_up_shadows import deviation

from convcheck.judge.checks.nonfinite import check_blow_up, check_fp32_stability, check_non_finite, check_skipped_steps
from convcheck.judge.evidence import Purpose
from convcheck.trace.events import FORCED_AMP, Clip, HeldOut, Unprobed


def check_traced(run, *probes, reruns=(), **options):
    traced = rerun(Purpose.PROBES, healthy().with_probes(*probes))
    return list(check_non_finite(evidence(run, reruns=[traced, *reruns], **options)))


def with_inf(part, run=None, only=None):
    return (run or healthy("fp16")).multiply(part, math.inf, since=7, until=7, only=only)


def forward_overflows(*steps):
    run = healthy("fp16", skipped=steps)
    for step in steps:
        run.at(step).loss = math.inf
    return run


def test_overflows_that_the_scaler_absorbs_pass():
    assert summary(check_traced(healthy("fp16", skipped=[1, 2, 9]))) == []


@pytest.mark.parametrize(("part", "where"), [("loss", None), ("gradients", "head.bias"), ("updates", "first.weight")])
def test_an_applied_step_must_be_finite(part, where):
    assert summary(check_traced(with_inf(part, healthy()))) == [("non-finite", 7, where, "failure")]


def test_any_rank_counts():
    ranks = healthy_ranks()
    ranks[1].at(7).loss = math.nan
    assert summary(check_non_finite(evidence(*ranks))) == [("non-finite", 7, None, "failure")]


def test_the_traced_operator_gives_the_place_and_the_line():
    finding = the_finding(check_traced(with_inf("loss"), origin(7)))
    assert (finding.where, finding.source) == ("head", "train.py:12")
    assert all(x in finding.seen for x in ("`exp` in head at train.py:12", "fp16", "step 7"))


def test_an_inf_in_backward_has_the_line_of_its_forward():
    finding = the_finding(check_traced(with_inf("gradients"), origin(7, phase="backward", overflow=False)))
    assert finding.source == "train.py:12"
    assert "backward pass of head at train.py:12" in finding.seen


@pytest.mark.parametrize(("is_finite_in_fp32", "advised"), [(True, "in fp32"), (False, "epsilon")])
def test_an_infinite_derivative_names_its_operator_and_the_remedy_follows_the_fp32_rerun(is_finite_in_fp32, advised):
    traced = origin(7, phase="backward", operator="aten.div", backward_of="aten.sqrt", overflow=False)
    in_fp32 = rerun(Purpose.FP32, healthy() if is_finite_in_fp32 else with_inf("gradients"))
    finding = the_finding(check_traced(with_inf("gradients"), traced, reruns=[in_fp32]))
    assert "`sqrt`" in finding.seen and "division" not in finding.message
    assert [x for x in ("in fp32", "epsilon") if x in finding.remedy] == [advised]


def test_the_backward_pass_is_not_blamed_for_the_loss_of_its_own_step():
    traced = origin(7, phase="backward", operator="aten.div", backward_of="aten.log", overflow=False)
    finding = the_finding(check_traced(with_inf("loss"), traced))
    assert "`log`" in finding.seen and "backward pass" not in finding.seen
    assert "log(0)" in finding.remedy


def test_the_rank_that_made_the_value_goes_before_one_that_inherited_it():
    ranks = healthy_ranks()
    ranks[0].with_probes(origin(7, module="first", from_finite=False))
    ranks[1].with_probes(origin(7))
    finding = the_finding(check_non_finite(evidence(with_inf("loss"), reruns=[rerun(Purpose.PROBES, *ranks)])))
    assert (finding.where, "on rank 1" in finding.seen) == ("head", True)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({}, "too large for fp16"),
        ({"constant": -1e9}, "-1e+09 is too large"),
        ({"dtype": "bfloat16"}, "why its inputs"),
        ({"phase": "optimizer", "dtype": "float32", "operator": "aten._fused_sgd_"}, "fused=False"),
        ({"overflow": False}, "outside its domain"),
        ({"from_finite": False}, "inputs and constants"),
        ({"phase": "optimizer"}, "master weights"),
        ({"phase": "optimizer", "dtype": "float32"}, "optimizer's state"),
        ({"phase": "optimizer", "from_finite": False}, "optimizer's state"),
    ],
)
def test_the_remedy_follows_the_origin(fields, remedy):
    assert remedy in the_finding(check_traced(with_inf("loss"), origin(7, **fields))).remedy


@pytest.mark.parametrize(("in_fp32", "words"), [(healthy(), "stays finite"), (with_inf("loss", healthy()), "fp32 too")])
def test_it_says_what_fp32_does(in_fp32, words):
    finding = the_finding(check_traced(with_inf("loss"), reruns=[rerun(Purpose.FP32, in_fp32)]))
    assert words in finding.seen and finding.in_fp32_too == (words == "fp32 too")


@pytest.mark.parametrize(("steps", "severity"), [((4, 9), "warning"), ((4, 9, 15), "failure")])
def test_two_forward_overflows_on_skipped_steps_are_only_a_warning(steps, severity):
    assert summary(check_traced(forward_overflows(*steps), origin(4))) == [("non-finite", 4, "head", severity)]


def test_one_skipped_nan_fails_if_it_was_no_overflow():
    assert summary(check_traced(forward_overflows(4), origin(4, overflow=False))) == [
        ("non-finite", 4, "head", "failure")
    ]


@pytest.mark.parametrize(
    ("probes", "cause", "where"),
    [
        ([headroom(7, overflows=True, highest=-1)], "scale-overflow", "head.bias"),
        ([headroom(7, overflows=True, highest=None), origin(7, phase="backward")], "non-finite", "head"),
        ([origin(7, phase="backward")], "scale-overflow", "head.bias"),
        ([origin(7, phase="backward", overflow=False)], "non-finite", "head"),
    ],
)
def test_the_scale_is_to_blame_only_if_a_lower_one_cures_it(probes, cause, where):
    assert summary(check_traced(with_inf("gradients"), *probes)) == [(cause, 7, where, "failure")]


@pytest.mark.parametrize(("scale", "cause"), [(1.0, "non-finite"), (2.0, "scale-overflow")])
def test_a_scale_of_one_is_never_to_blame(scale, cause):
    run = with_inf("gradients")
    run.at(7).scale = scale
    assert the_finding(check_traced(run, origin(7, phase="backward"))).cause == cause


def test_an_overflow_that_the_forced_scaler_cannot_see_advises_bf16():
    run = with_inf("gradients")
    assert "bf16" not in the_finding(check_traced(run, origin(7, phase="backward"))).remedy
    run.records[-1].notes[FORCED_AMP] = "fp16"
    assert "bf16" in the_finding(check_traced(run, origin(7, phase="backward"))).remedy


def test_a_skipped_step_that_poisons_running_statistics():
    said = check_traced(with_inf("buffers", healthy("fp16", skipped=[7], batch_norm=True)))
    assert summary(said) == [("buffers", 7, RUNNING_MEAN, "failure")]
    assert "skipped" in the_finding(said).seen


def test_a_buffer_that_is_inf_in_the_reference_too_passes():
    run = with_inf("buffers", healthy(batch_norm=True))
    assert summary(check_traced(run, reference=run)) == []


@pytest.mark.parametrize(("logged", "step"), [(10, 10), (0, None)])
def test_a_metric_that_is_not_finite(logged, step):
    run = healthy()
    run.metrics["held_out_loss"][logged] = math.nan
    assert summary(check_traced(run)) == [("non-finite", step, "held_out_loss", "failure")]


@pytest.mark.parametrize(("phase", "source"), [("evaluation", "train.py:12"), ("forward", None)])
def test_a_metric_has_the_line_only_of_a_value_that_arose_after_the_step(phase, source):
    run = healthy()
    run.metrics["held_out_loss"][10] = math.nan
    assert the_finding(check_traced(run, origin(10, phase=phase))).source == source


def test_a_held_out_loss_must_be_finite_unless_the_references_is_not():
    run = healthy().with_probes(HeldOut(step=7, name="eval_loss", total=math.nan, count=8, samples=[]))
    traced = origin(7, phase="evaluation")
    assert summary(check_traced(run, traced)) == [("non-finite", 7, "head", "failure")]
    assert the_finding(check_traced(run, traced, baseline=None)).source == "train.py:12"
    assert check_traced(run, traced, reference=run) == []


def test_a_tracer_that_could_not_run_is_due():
    broken = Unprobed(probe="origin", step=7, reason="it raised", rerun=False)
    assert summary(check_traced(with_inf("loss"), broken))[0] == ("origin of the inf or NaN", "due")


def check_skips(run, *probes):
    return list(check_skipped_steps(evidence(run, reruns=[rerun(Purpose.PROBES, healthy().with_probes(*probes))])))


def judge_skips(run, *probes):
    return summary(check_skips(run, *probes))


def skipping(skipped, steps=20):
    return healthy("fp16", steps, skipped)


def test_a_quarter_of_the_steps_must_be_left_once_the_scale_has_settled():
    assert judge_skips(skipping(range(1, 16))) == []
    assert judge_skips(skipping(range(1, 17))) == [("scale-collapse", 1, None, "failure")]


def test_eight_skips_in_a_row_are_a_collapse():
    assert judge_skips(skipping(range(5, 12), steps=50)) == []
    assert judge_skips(skipping(range(5, 13), steps=50)) == [("scale-collapse", 5, None, "failure")]


@pytest.mark.parametrize(("steps", "spare"), [(15, 4), (50, 10)])
def test_odd_batches_explain_four_later_skips_or_a_fifth_of_the_steps(steps, spare):
    odd = range(3, steps, 2)
    assert judge_skips(skipping(odd[:spare], steps)) == []
    assert judge_skips(skipping(odd[: spare + 1], steps)) == [("scale-collapse", 3, None, "failure")]


def test_each_growth_of_the_scale_excuses_a_skip():
    run = skipping([3, 5, 7, 9, 11])
    assert judge_skips(run) == [("scale-collapse", 3, None, "failure")]
    for record in run.since(15):
        record.scale *= 2
    assert judge_skips(run) == []


@pytest.mark.parametrize(("phase", "cause"), [("forward", "non-finite"), ("backward", "scale-collapse")])
def test_a_collapse_names_its_origin(phase, cause):
    probes = origin(7, phase=phase), headroom(7, overflows=True, highest=None)
    assert judge_skips(skipping(range(7, 21)), *probes) == [(cause, 7, "head", "failure")]
    assert the_finding(check_skips(skipping(range(7, 21)), *probes)).source == "train.py:12"


def test_a_scale_that_starts_far_too_high():
    run, probe = skipping(range(1, 18)), headroom(1, overflows=True, lowest=-21, highest=-17)
    assert judge_skips(run, probe) == [("skipped-steps", 1, None, "failure")]
    remedy = the_finding(check_skips(run, probe)).remedy
    assert all(x in remedy for x in ("2^-11 to 2^-7", "2^-9", "init_scale"))


def test_skips_that_go_on_at_safe_scales_are_a_collapse():
    run, probe = skipping(range(1, 21)), headroom(1, overflows=True, lowest=-21, highest=-2)
    assert judge_skips(run, probe) == [("scale-collapse", 1, None, "failure")]


def test_a_scale_that_never_falls():
    run, probe = skipping(range(1, 21)), headroom(1, overflows=True, lowest=None, highest=-2)
    for record in run.records:
        record.scale = 1024.0
    assert judge_skips(run) == [("skipped-steps", 1, None, "failure")]
    assert judge_skips(run, probe) == [("scale-overflow", 1, None, "failure")]
    for probes in ([], [probe]):
        assert the_finding(check_skips(run, origin(1, phase="backward"), *probes)).source == "train.py:12"
    assert all(x in the_finding(check_skips(run, probe)).remedy for x in ("up to 256", "of 64"))


UNSTABLE = [("recipe-unstable", 6, None, "failure")]


def climbing(peak, end):
    """Its loss is `peak` times its first at step 6, and `end` times it at the last step."""
    run = healthy()
    run.at(6).loss, run.at(20).loss = peak * run.at(1).loss, end * run.at(1).loss
    return run


def check_with_fp32_rerun(run, in_fp32):
    return list(check_fp32_stability(evidence(run, reruns=[rerun(Purpose.FP32, in_fp32)])))


@pytest.mark.parametrize("first", [3e-8, -0.002], ids=["cancelled", "signed"])
@pytest.mark.parametrize(("share_of_gradient", "diverges"), [(9, False), (11, True)])
def test_a_loss_that_starts_near_zero_is_measured_by_its_gradient(first, share_of_gradient, diverges):
    run = healthy()
    gradient = math.hypot(*run.records[0].gradients.values())
    for step in run.records:
        step.loss = first if step.step == 1 else share_of_gradient * gradient
    assert bool(summary(check_blow_up(evidence(run)))) == diverges


def test_a_healthy_run_does_not_diverge():
    assert summary(check_fp32_stability(evidence(healthy()))) == summary(check_blow_up(evidence(healthy()))) == []


def test_a_case_that_is_stable_in_fp32_has_a_sound_recipe():
    assert summary(check_with_fp32_rerun(climbing(20, 20), healthy())) == []


@pytest.mark.parametrize(
    ("peak", "end", "diverges"), [(9.9, 5, False), (10.1, 5, True), (20, 1.9, False), (20, 2.1, True)]
)
def test_a_loss_diverges_if_it_climbs_tenfold_and_does_not_come_back(peak, end, diverges):
    run = climbing(peak, end)
    assert summary(check_with_fp32_rerun(run, run)) == (UNSTABLE if diverges else [])
    assert summary(check_blow_up(evidence(run))) == ([("curve", 6, None, "failure")] if diverges else [])


@pytest.mark.parametrize(("since", "factor", "diverges"), [(1, 1, False), (10, 1e4, True), (20, 1e4, True)])
def test_the_scatter_of_a_saturated_loss_is_no_divergence(since, factor, diverges):
    """These are from a healthy contrastive loss. Its last value is over 200 times its first."""
    losses = [61, 6.4, 32, 240, 24, 14, 43, 3.8, 81, 1200, 98, 210, 110, 21, 58, 1.2, 73, 1100, 460, 14000]
    run = healthy()
    for record, loss in zip(run.records, losses, strict=True):
        record.loss = loss * (factor if record.step >= since else 1)
    assert bool(summary(check_blow_up(evidence(run)))) == diverges


@pytest.mark.parametrize(("error", "step", "expected"), [(0.11, 6, []), (0.09, 6, UNSTABLE), (0.11, 7, UNSTABLE)])
def test_precision_is_not_cleared_where_a_line_lost_it_before(error, step, expected):
    run = climbing(20, 20)
    run.probes.append(deviation(error, step=step))
    assert summary(check_with_fp32_rerun(run, run)) == expected


def test_a_loss_may_climb_where_the_references_does():
    assert summary(check_blow_up(evidence(climbing(20, 20), reference=climbing(20, 20)))) == []


def with_nan():
    return healthy().multiply("loss", math.nan, since=6)


def test_a_nan_under_the_references_recipe_is_an_operators_fault():
    assert summary(check_with_fp32_rerun(with_nan(), with_nan())) == []


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("groups", [{"lr": 3.0}], "0.01"), ("clips", [Clip(kind="value", limit=9)], "clip")],
)
def test_a_nan_under_another_recipe_names_the_difference(field, value, words):
    run = with_nan()
    setattr(run.at(1), field, value)
    assert summary(check_with_fp32_rerun(run, run)) == UNSTABLE
    assert words in the_finding(check_with_fp32_rerun(run, run)).seen
