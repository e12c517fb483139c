"""Which remedies are tried, and what is concluded. The verdicts and the search's answers are made up."""

from dataclasses import replace

import made_up
import pytest

from convcheck.core.findings import found
from convcheck.core.results import CaseResult, KeptPlace
from convcheck.judge.fix import remedy
from convcheck.trace.events import Call
from convcheck.trace.shadow_events import LostChange, Place


@pytest.fixture
def fix(lab, monkeypatch):
    """`find` takes the kept places and the settings, and returns a finding or None. A search returns its `where`."""

    def find_places(search, findings, evidence):
        search.model_calls = [x.where for x in findings if x.where == "calls_model.py:3"]
        return [KeptPlace(x.where, figures="Measured.") for x in findings if x.where]

    def run(find, precision="fp16", **keys):
        def judge(jobs, case):
            finding = find(case.keep_fp32, jobs.settings)
            outcome = "failed" if finding and finding.severity == "failure" else "passed"
            result = CaseResult(case.name, outcome, findings=[finding] if finding else [], precision=case.precision)
            is_all_kept = any("model" in x for x in case.keep_fp32)
            return replace(result, keep_fp32=case.keep_fp32, folder="fp32" if is_all_kept else precision)

        case = {"name": "case", "command": "program", "precision": precision, **keys}
        jobs = lab.jobs(reference={"command": "reference"}, cases=[case])
        return remedy.fix_case(jobs, jobs.suite.cases[0], judge, times_steps=False)

    monkeypatch.setattr(remedy.Search, "find_places", find_places)
    monkeypatch.setattr(remedy, "read_run", lambda folder: [made_up.healthy(folder.name)])
    return run


def finding(cause, where=None, severity="failure"):
    return found(cause, 1, where, "Seen.", None, severity=severity)


def test_a_finding_that_the_first_one_hid_is_removed_too(fix):
    def find(kept, settings):
        return next(
            (finding(cause, x) for x, cause in (("a", "non-finite"), ("b", "precision-loss")) if x not in kept), None
        )

    result = fix(find, expect="non-finite")
    assert (result.outcome, result.fix.outcome, result.keep_fp32) == ("passed", "proven", ["a", "b"])


@pytest.mark.parametrize(("warned", "places"), [("b", ["a", "b"]), ("model", ["a"])])
def test_a_warning_that_is_left_is_removed_too_unless_that_takes_the_whole_model(fix, warned, places):
    def find(kept, settings):
        if "a" not in kept:
            return finding("non-finite", "a")
        return None if warned in kept else finding("precision-loss", warned, severity="warning")

    assert fix(find).keep_fp32 == places


def test_a_warning_that_is_left_stays_if_it_would_take_many_places(fix, monkeypatch):
    def find_places(search, findings, evidence):
        return [KeptPlace(x, figures="Measured.") for x in findings[0].where]

    def find(kept, settings):
        if not kept:
            return finding("precision-loss", "a")
        return None if "b" in kept else finding("precision-loss", "bcd", severity="warning")

    monkeypatch.setattr(remedy.Search, "find_places", find_places)
    result = fix(find)
    assert (result.keep_fp32, len(result.warnings), len(result.fix.rejected)) == (["a"], 1, 1)


def test_a_remedy_that_the_check_does_not_confirm_is_no_fix(fix):
    result = fix(lambda kept, settings: finding("curve") if kept else finding("precision-loss", "head"))
    assert (result.outcome, result.cause, result.keep_fp32) == ("failed", "precision-loss", [])
    assert result.fix.outcome == "not found" and "curve" in result.fix.obstacle


@pytest.mark.parametrize(
    ("cause", "setting"),
    [
        ("gradient-underflow", "loss_scale"),
        ("gradient-underflow", "bf16_autocast"),
        ("non-finite", "bf16_autocast"),
        ("lost-updates", "no_casts"),
    ],
)
def test_the_setting_that_passes_is_the_remedy(fix, cause, setting):
    result = fix(lambda kept, given: None if getattr(given, setting) else finding(cause, "head"))
    assert (result.fix.outcome, result.keep_fp32, len(result.fix.settings)) == ("proven", [], 1)
    assert result.precision == ("bf16" if setting == "bf16_autocast" else "fp16")


def test_optimizer_state_in_half_precision_is_kept_as_a_place(fix, monkeypatch):
    place = Place(operator="aten.mul_", phase="optimizer")
    change = LostChange(step=2, tensor=None, role="state", dtype="bfloat16", place=place, lost=1, share=1)
    monkeypatch.setattr(remedy, "read_run", lambda folder: [made_up.healthy("fp16").with_probes(change)])
    result = fix(lambda kept, settings: None if kept else finding("lost-updates", "adam.py:37-46"))
    assert (result.keep_fp32, result.fix.settings) == (["adam.py:37-46"], [])


def test_an_inf_in_the_update_of_half_weights_needs_fp32_weights_and_no_place(fix, monkeypatch):
    run = made_up.healthy("fp16")
    run.records[0].calls["step"] = Call(source="train.py:21")
    for _, tensor in run.tensors.values():
        tensor.dtype = "float16"
    monkeypatch.setattr(remedy, "read_run", lambda folder: [run])

    def find(kept, settings):
        in_step = replace(finding("non-finite", "head.bias"), source="train.py:21")
        return None if settings.no_casts else in_step if kept else finding("non-finite", "norm")

    result = fix(find)
    assert (result.fix.outcome, result.keep_fp32, len(result.fix.settings)) == ("proven", [], 1)
    assert ["`norm`" in x and "non-finite" in x for x in result.fix.rejected] == [True]


def test_a_module_that_differs_from_its_fp32_copy_is_kept(fix):
    mismatch = replace(finding("kernel-mismatch", "norm"), depends_on_dtype=True)
    assert fix(lambda kept, settings: None if kept else mismatch).keep_fp32 == ["norm"]


def test_keeping_the_whole_model_is_no_gain(fix):
    result = fix(lambda kept, settings: None if kept else finding("precision-loss", "model"))
    assert (result.outcome, result.fix.outcome, result.keep_fp32) == ("failed", "no gain", [])


def test_a_line_that_also_calls_the_model_does_not_show_that_the_format_has_no_gain(fix):
    result = fix(lambda kept, settings: None if kept else finding("precision-loss", "calls_model.py:3"))
    assert result.fix.outcome == "not found" and "calls_model.py:3" in result.fix.obstacle


def test_bf16_is_preferred_to_keeping_the_whole_model(fix):
    result = fix(lambda kept, settings: None if kept or settings.bf16_autocast else finding("non-finite", "model"))
    assert (result.fix.outcome, result.precision, result.keep_fp32) == ("proven", "bf16", [])


@pytest.mark.parametrize(("is_removed", "outcome"), [(True, "proven"), (False, "not found")])
def test_a_warning_counts_as_fixed_only_if_it_goes(fix, is_removed, outcome):
    warning = finding("precision-loss", "head", severity="warning")
    result = fix(lambda kept, settings: None if kept and is_removed else warning)
    assert (result.outcome, result.fix.outcome) == ("passed", outcome)


@pytest.mark.parametrize(
    ("fault", "precision", "outcome"),
    [
        (None, "fp16", "not needed"),
        (finding("clip-before-unscale", "head"), "fp16", "not precision"),
        (replace(finding("non-finite", "head"), in_fp32_too=True), "fp16", "not precision"),
        (finding("kernel-mismatch", "head"), "fp16", "not precision"),
        (finding("non-finite", "head"), "fp32", "not precision"),
    ],
)
def test_nothing_is_tried_without_a_fault_of_precision(fix, fault, precision, outcome):
    verdicts = iter([fault])
    result = fix(lambda kept, settings: next(verdicts), precision)
    assert (result.fix.outcome, result.failures) == (outcome, [fault] if fault else [])
