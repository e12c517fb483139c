"""`accept:` and `keep_fp32:` in whole verdicts, on made-up runs."""

from dataclasses import replace

import pytest
from made_up import baseline, evidence, healthy
from made_up_shadows import deviation, place
from made_up_verdicts import healthy_reference, judge_made_up

from convcheck.judge.checks.precision import list_fp32_modules
from convcheck.report import text
from convcheck.trace import events
from convcheck.trace.events import KeptPlaces, Measurement

A, B = "precision-loss@train.py:12", "precision-loss@train.py:20"


def with_faults(lines, has_bug=False, can_be_kept=True):
    """Return a program in which each of these lines loses precision and moves the loss, unless it is kept in fp32."""

    def program(run_plan):
        kept, run = run_plan.interventions.keep_fp32, healthy("fp16")
        left = [x for x in lines if f"train.py:{x}" not in kept]
        if run_plan.probes.shadow and not run_plan.interventions.eager:
            run.probes += [deviation(0.5, dtype="float16", rounded=place(x), magnified=place(x)) for x in left]
        if kept and not can_be_kept:
            run.probes.append(KeptPlaces(not_kept={kept[0]: "It is compiled."}))
        return run.multiply("loss", 1.5, since=8) if left or has_bug else run

    return program


def without_twins():
    return replace(baseline().without_bands(), twins=0)


def describe(result):
    return result.outcome, [(x.cause, x.source, x.accepted) for x in result.findings]


def test_accepting_one_line_leaves_the_other_red(lab):
    result = judge_made_up(lab, with_faults([12, 20]), accept=A)
    assert (result.outcome, result.failures[0].source) == ("failed", "train.py:20")
    assert [(x.source, x.accepted) for x in result.warnings] == [("train.py:12", A)]
    assert "measured in a rerun in which convcheck kept `train.py:12`" in result.failures[0].message


def test_accepting_both_passes_and_lists_both(lab):
    result = judge_made_up(lab, with_faults([12, 20]), accept=[A, B])
    assert describe(result) == ("passed", [("precision-loss", "train.py:12", A), ("precision-loss", "train.py:20", B)])
    assert text.describe_case("suite", result).count("Accepted, precision-loss") == 2


@pytest.mark.parametrize(
    ("module", "accepted", "kept"), [("Model", "Model", "train.py:12"), ("head", "head", "head"), ("head", "*", "head")]
)
def test_the_rerun_keeps_only_the_accepted_findings_own_line_or_layer(lab, module, accepted, kept):
    places = set()

    def program(run_plan):
        places.update(run_plan.interventions.keep_fp32)
        line = place(12, module=module)
        faults = (
            [] if run_plan.interventions.keep_fp32 else [deviation(0.5, dtype="float16", rounded=line, magnified=line)]
        )
        return healthy("fp16").with_probes(*faults)

    assert judge_made_up(lab, program, accept=f"precision-loss@{accepted}").outcome == "passed"
    assert places == {kept}


@pytest.mark.parametrize("can_be_kept", [True, False])
def test_twins_on_demand_are_made_only_for_the_run_that_is_judged(lab, can_be_kept):
    twins = []

    def program(run_plan):
        run = with_faults([12], can_be_kept=can_be_kept)(run_plan)
        kept = [Measurement(probe=events.FP32_MODULES, step=1, values={"head": 1.0})]
        return run.with_probes(*kept) if run_plan.interventions.keep_fp32 else run

    def reference(run_plan):
        twins.append(run_plan.numerics.twin)
        return healthy_reference(run_plan)

    result = judge_made_up(lab, program, reference, without_twins(), accept=A)
    assert (result.cause, {bool(x.exact) for x in twins if x}) == (None, {can_be_kept})
    assert "the loss curve" in result.checks


@pytest.mark.parametrize("make_baseline", [baseline, without_twins])
def test_a_fault_that_shows_only_in_the_curves_still_fails(lab, make_baseline):
    assert judge_made_up(lab, with_faults([12], has_bug=True), baseline=make_baseline(), accept=A).cause == "curve"


def test_if_the_place_cannot_be_kept_the_curves_are_reported_as_not_judged(lab):
    result = judge_made_up(lab, with_faults([12], can_be_kept=False), accept=A)
    assert describe(result) == ("passed", [("precision-loss", "train.py:12", A), ("no-bands", None, None)])
    assert "is compiled" in result.notes_of("accepted")[0]


@pytest.mark.parametrize(("lines", "outcome"), [([], "passed"), ([13], "failed")])
def test_an_acceptance_that_matches_nothing_is_pointed_out(lab, lines, outcome):
    result = judge_made_up(lab, with_faults(lines), accept=A)
    assert (result.outcome, result.findings[-1].cause) == (outcome, "unused-acceptance")
    assert ("precision-loss@train.py:13" in result.findings[-1].seen) == bool(lines)


@pytest.mark.parametrize(("factor", "cause"), [(1.5, None), (3, "curve")])
def test_the_reference_is_replayed_with_an_accepted_setting(lab, factor, cause):
    def with_decay(run, factor):
        run.at(1).groups[0]["weight_decay"] = 0.5
        return run.multiply("loss", factor, since=8)

    def reference(run_plan):
        decays = [group.get("weight_decay") for step in run_plan.interventions.replay for group in step.groups]
        return with_decay(healthy(), 1.5) if 0.5 in decays else healthy()

    result = judge_made_up(lab, lambda _: with_decay(healthy("fp16"), factor), reference, accept="settings@*")
    assert (result.cause, [x.accepted for x in result.warnings]) == (cause, ["settings@*"])


def test_a_case_that_keeps_everything_in_fp32_passes_with_a_warning(lab):
    run = replace(healthy(), precision="fp16")
    assert judge_made_up(lab, lambda _: run).cause == "precision-not-applied"
    run.probes.append(KeptPlaces(replaced=["float16"]))
    result = judge_made_up(lab, lambda _: run, keep_fp32="*")
    assert describe(result) == ("passed", [("precision-not-applied", None, None)])
    assert "`*` ran in fp32" in text.conclude(result)


def test_a_case_with_a_kept_module_gets_twins_that_do_not_round_it(lab):
    run, twins = healthy("fp16"), []
    run.probes.append(Measurement(probe=events.FP32_MODULES, step=1, values={"head": 1.0}))

    def reference(run_plan):
        twins.append(run_plan.numerics.twin)
        return healthy_reference(run_plan)

    judge_made_up(lab, lambda _: run, reference)
    assert not any(twins)
    assert judge_made_up(lab, lambda _: run, reference, keep_fp32="head").outcome == "passed"
    assert {tuple(x.exact) for x in twins if x} == {("head",)}


def test_the_twins_of_an_fp32_case_round_every_module():
    probe = Measurement(probe=events.FP32_MODULES, step=1, values={"head": 1.0})
    assert [list_fp32_modules(evidence(healthy(x).with_probes(probe))) for x in ("bf16", "fp32")] == [["head"], []]
