import math

import pytest
from made_up import INPUTS, RUNNING_MEAN, away, compared, evidence, healthy, healthy_ranks, rerun, summary
from made_up_shadows import deviation, lost_change, with_gap

from convcheck.core.findings import Shared, Suspect, found
from convcheck.judge import diagnosis
from convcheck.judge.diagnosis import INVARIANTS_ONLY, Tier, diagnose
from convcheck.judge.evidence import Purpose
from convcheck.trace.events import Compared, Inputs, Modules


def diagnosed(*ranks, **options):
    return diagnose(evidence(*ranks, **options))


def causes(*ranks, **options):
    return [(x.cause, x.severity) for x in diagnosed(*ranks, **options).findings]


def departing(run=None, since=8):
    return (run or healthy()).multiply("loss", away(20), since)


def at_another_rate(run, since=1):
    for record in run.since(since):
        record.groups[0]["lr"] = 0.02
    return run


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("world", [1, 2])
def test_a_healthy_run_has_no_finding_and_nothing_unchecked(precision, world):
    result = diagnosed(*healthy_ranks(world, precision=precision))
    assert (result.findings, result.not_checked, result.fails_without_bands) == ([], [], False)


def test_a_failure_that_twins_may_overturn_is_not_reported_before_them():
    result = diagnose(evidence(healthy().multiply("loss", 1000, since=10)), (Tier.NO_BANDS,))
    assert ([x.cause for x in result.failures], result.reportable_before_twins) == (["curve"], [])
    costly = diagnose(with_gap(0.5), (Tier.COST,))
    assert costly.reportable_before_twins == costly.failures != []


def finding(cause, step, severity="failure", source=None):
    return found(cause, step, None, "Seen.", "Remedy.", severity=severity, source=source)


@pytest.fixture
def ordered(monkeypatch):
    """Return a function that diagnoses a run whose only check yields the given results."""

    def run(*results):
        monkeypatch.setattr(diagnosis, "CHECKS", [(lambda _: iter(results), Tier.EXACT)])
        return diagnosed(healthy()).findings

    return run


def test_measured_faults_go_before_symptoms_and_failures_before_warnings(ordered):
    findings = ordered(finding("curve", 1), finding("non-finite", 1, "warning"), finding("data", 9))
    assert [x.cause for x in findings] == ["data", "curve", "non-finite"]


def test_only_the_first_failure_is_kept_for_each_cause_and_place(ordered):
    findings = ordered(finding("curve", 1, "warning"), finding("curve", 9), finding("curve", 3))
    assert [x.step for x in findings] == [9]


def test_one_cause_at_two_lines_gives_two_findings(ordered):
    sources = ["train.py:40", "train.py:12", "train.py:40", None]
    findings = ordered(*(finding("precision-loss", 1, source=source) for source in sources))
    assert [x.source for x in findings] == ["train.py:40", "train.py:12"]


@pytest.mark.parametrize(
    ("other", "leads"),
    [
        (finding("schedule", 6), True),
        (finding("schedule", 7), False),
        (finding("schedule", 6, "warning"), False),
        (finding("curve", 6), False),
        (finding("nondeterministic", 12), True),
        (finding("duplicate-noise", 12), True),
        (finding("stale-weights", None), True),
    ],
)
def test_only_a_failure_that_could_explain_a_nan_goes_before_it(ordered, other, leads):
    assert ordered(finding("non-finite", 7), other)[0].cause == (other.cause if leads else "non-finite")


def test_a_measured_fault_goes_before_an_earlier_suspect(ordered):
    findings = ordered(Suspect(finding("lost-updates", 1)), finding("curve", 9), finding("clipping", 9))
    assert [x.cause for x in findings if x.severity == "failure"] == ["clipping", "lost-updates", "curve"]


def test_a_fault_that_the_reference_shares_is_a_warning(ordered):
    assert [x.severity for x in ordered(Shared(finding("double-softmax", 1)), finding("curve", 9))] == [
        "failure",
        "warning",
    ]


def test_only_a_failure_that_needs_no_band_is_exact():
    assert not diagnosed(departing()).fails_without_bands
    assert not diagnosed(healthy(batch_norm=True).multiply("buffers", 2)).fails_without_bands
    assert diagnosed(at_another_rate(healthy())).fails_without_bands


def test_a_suspect_is_a_warning_until_a_signal_leaves_its_band():
    run = healthy().with_probes(lost_change(0.2))
    assert causes(run) == [("lost-updates", "warning")]
    result = diagnosed(departing(run))
    assert ([x.cause for x in result.failures], result.fails_without_bands) == (["lost-updates", "curve"], False)


def test_a_silent_suspect_is_not_reported_until_a_signal_leaves_its_band():
    run = healthy().with_probes(Modules(step=1, modules=[compared(slope=0.3)]))
    assert causes(run) == []
    assert causes(departing(run)) == [("kernel-mismatch", "failure"), ("curve", "failure")]


def test_a_departure_by_chance_does_not_make_a_suspect_a_failure():
    run = departing(healthy().with_probes(lost_change(0.2)))
    reruns = [rerun(Purpose.CONFIRMING, healthy())]
    assert causes(run, reruns=reruns) == [("lost-updates", "warning")]


def test_an_intended_difference_is_not_reported_and_hides_no_other_finding():
    run = at_another_rate(healthy())
    assert causes(run) == [("schedule", "failure")]
    assert causes(run, intended=["schedule"]) == []
    assert causes(departing(run), intended=["schedule"]) == [("curve", "failure")]


def test_an_intended_difference_is_not_reported_as_a_suspect():
    run = healthy()
    run.models[0].optimizer_class = "Adam"
    assert (causes(run), causes(run, intended=["settings"])) == ([("settings", "warning")], [])


def test_statistics_that_are_not_finite_are_never_intended():
    run = healthy(batch_norm=True)
    run.models[0].buffers[RUNNING_MEAN] = "float16"
    assert causes(run, intended=["buffers"]) == []
    assert causes(run.multiply("buffers", math.inf, since=7), intended=["buffers"]) == [("buffers", "failure")]


@pytest.mark.parametrize(("step", "cause"), [(10, "schedule"), (11, "resume"), (15, "resume"), (16, "schedule")])
def test_a_first_failure_within_five_steps_of_a_resume_is_blamed_on_the_resume(step, cause):
    run = at_another_rate(healthy(), since=step)
    run.resumed_after = [10]
    assert summary(diagnosed(run).findings)[0] == (cause, step, "first.weight", "failure")


def test_a_resume_gives_its_symptom_and_is_not_blamed_for_an_earlier_failure():
    run = at_another_rate(healthy(), since=11)
    run.resumed_after = [10]
    assert all(part in diagnosed(run).findings[0].seen for part in ("after step 10", "first.weight", "0.02"))
    assert [cause for cause, _ in causes(departing(run, since=8))] == ["schedule", "curve"]


def test_the_compiler_is_blamed_first_if_an_eager_rerun_is_healthy():
    run = healthy().multiply("loss", math.nan, since=7)
    assert causes(run, reruns=[rerun(Purpose.EAGER, run)])[0][0] == "non-finite"
    assert causes(run, reruns=[rerun(Purpose.EAGER, healthy())])[0][0] == "kernel-mismatch"
    unrepeated = [rerun(Purpose.EAGER, healthy()), rerun(Purpose.REPEAT, healthy())]
    assert causes(run, reruns=unrepeated)[0][0] == "nondeterministic"


def test_without_bands_only_invariants_and_an_exploding_loss_count():
    run = departing(at_another_rate(healthy()))
    assert diagnose(evidence(run), INVARIANTS_ONLY).findings == []
    exploding = evidence(run.multiply("loss", 100, since=9))
    assert summary(diagnose(exploding, INVARIANTS_ONLY).findings) == [("curve", 9, None, "failure")]


def test_a_changed_environment_is_a_remark_on_a_leading_failure_only():
    run = healthy().with_probes(lost_change(0.2))
    run.models[0].environment["torch"] = "2.12.0"
    (warning,) = diagnosed(run).findings
    lead, echo = diagnosed(departing(run)).findings
    assert ["torch 2.11.0 to 2.12.0" in remark for remark in lead.message.splitlines()[2:]] == [True]
    assert warning.message.splitlines()[2:] == echo.message.splitlines()[2:] == []


@pytest.mark.parametrize(("world", "batch_norm", "remarked"), [(2, True, True), (2, False, False), (1, True, False)])
def test_a_different_number_of_ranks_is_mentioned_only_for_a_model_with_batch_norm(world, batch_norm, remarked):
    lead = diagnosed(*map(departing, healthy_ranks(world, batch_norm=batch_norm))).findings[0]
    assert (lead.cause, "splits the batch in the same way" in lead.message) == ("curve", remarked)


@pytest.mark.parametrize(("step", "lead"), [(3, "schedule"), (4, "data")])
def test_the_earliest_exact_cause_leads(step, lead):
    run = at_another_rate(healthy(), since=step)
    run.at(4).data[INPUTS].rows = 32
    assert causes(run)[0][0] == lead


@pytest.mark.parametrize(("since", "lead"), [(4, "curve"), (5, "data")])
def test_data_that_differ_only_after_the_runs_diverge_are_not_the_leading_cause(since, lead):
    run = departing(since=since)
    run.at(5).data[INPUTS].rows = 63
    assert causes(run)[0] == (lead, "failure")
    assert "data" in dict(causes(run))


def test_an_exact_cause_goes_before_an_earlier_departure_from_a_band():
    assert causes(at_another_rate(healthy().multiply("gradients", 2), since=9))[0][0] == "schedule"


def test_a_loss_that_differs_at_step_1_is_reported_with_what_matches_the_reference():
    run = departing(since=1).multiply("gradients", 1.5)
    (lead,) = diagnosed(run).findings
    assert (lead.cause, "the inputs" in lead.message) == ("curve", True)
    assert "the starting weights" not in diagnosed(departing(since=2)).findings[0].message
    for record in run.records:
        record.data = {}
    message = diagnosed(run).findings[0].message
    assert ("the starting weights" in message, "the inputs" in message) == (True, False)


def test_a_generic_cause_at_step_1_lists_what_could_not_be_ruled_out():
    run, reference = departing(since=1).multiply("gradients", 1.5), healthy()
    assert "targets" in diagnosed(run).findings[0].message
    assert "targets" not in diagnosed(departing(since=2)).findings[0].message
    for trace in (run, reference):
        trace.at(1).targets = {"class labels": Inputs(rows=64, sketch=[64, 1e9])}
    run.at(1).backwards = 2
    message = diagnosed(run, reference=reference).findings[0].message
    assert "targets" not in message and "is 2, and 1 in the reference" in message


@pytest.mark.parametrize(
    ("probe", "part", "since", "leader"),
    [
        (lost_change(0.2), "loss", 1, "curve"),  # no update has been made yet
        (lost_change(0.2), "loss", 2, "lost-updates"),
        (lost_change(0.2), "gradients", 2, "gradient-scale"),
        (lost_change(0.2), "updates", 1, "lost-updates"),
        (deviation(0.015, dtype="float16", peak=0.06), "loss", 1, "precision-loss"),
        (deviation(0.01, dtype="float16"), "updates", 1, "update-scale"),
        (deviation(0.05, phase="evaluation", sink="read"), "loss", 8, "curve"),
    ],
)
def test_a_suspect_goes_first_only_if_it_could_have_caused_the_departure(probe, part, since, leader):
    assert causes(healthy().with_probes(probe).multiply(part, 0.5, since))[0] == (leader, "failure")


def beside_a_gap(run, gap=0.5, **options):
    return [(x.cause, x.severity) for x in diagnose(with_gap(gap, run=run, **options)).findings]


def test_a_loss_gap_fails_a_case_without_ending_the_search_for_a_bug():
    result = diagnose(with_gap(0.5))
    assert [x.cause for x in result.failures] == ["precision-loss"]
    assert result.costs_too_much and not result.fails_without_bands and not result.is_decided


def test_a_loss_gap_goes_after_a_bug():
    gap = ("precision-loss", "failure")
    assert beside_a_gap(at_another_rate(healthy("bf16"), since=18)) == [("schedule", "failure"), gap]
    assert beside_a_gap(healthy("bf16").multiply("gradients", 2))[:2] == [("gradient-scale", "failure"), gap]


@pytest.mark.parametrize(("module", "lead"), [("head", "precision-loss"), ("body", "kernel-mismatch")])
def test_a_loss_gap_goes_before_a_mismatch_of_its_own_module(module, lead):
    compared = Modules(step=1, modules=[Compared(name=module, type="Distances", compiled=False, output=0.2)])
    assert beside_a_gap(healthy("bf16").with_probes(compared))[0] == (lead, "failure")


@pytest.mark.parametrize(("module", "echoes"), [("head", []), ("body", ["kernel-mismatch"])])
def test_a_module_that_loses_precision_is_not_also_a_kernel_mismatch(module, echoes):
    run = healthy("bf16").with_probes(deviation(0.5), Modules(step=1, modules=[compared(module, output=0.2)]))
    assert [cause for cause, _ in causes(run)] == ["precision-loss", *echoes]


def test_a_loss_gap_goes_before_a_curve_unless_that_departs_in_fp32_too():
    gap, curve = ("precision-loss", "failure"), ("curve", "failure")
    assert beside_a_gap(departing(healthy("bf16")), reruns=[rerun(Purpose.FP32, healthy())]) == [gap, curve]
    assert beside_a_gap(departing(healthy("bf16")), reruns=[rerun(Purpose.FP32, departing())]) == [curve, gap]
    assert beside_a_gap(departing(healthy("bf16")), gap=0.01) == [curve, ("precision-loss", "warning")]


def test_a_doubtful_gap_fails_only_with_a_symptom_that_fp32_lacks():
    def doubtful(run, in_fp32):
        return beside_a_gap(run, gap=0.01, floor=0.1, reruns=[rerun(Purpose.FP32, in_fp32)])

    assert doubtful(healthy("bf16"), healthy()) == [("precision-loss", "warning")]
    assert doubtful(departing(healthy("bf16")), healthy()) == [("precision-loss", "failure"), ("curve", "failure")]
    assert doubtful(departing(healthy("bf16")), departing()) == [("curve", "failure"), ("precision-loss", "warning")]


def test_a_line_that_loses_precision_goes_before_the_gap_that_it_causes():
    def lead(error):
        return diagnose(with_gap(0.5, run=healthy("bf16").with_probes(deviation(error, sink="gradient")))).findings

    assert [(x.step, x.severity) for x in (lead(0.5)[0], lead(0.05)[0])] == [(1, "failure"), (13, "failure")]
