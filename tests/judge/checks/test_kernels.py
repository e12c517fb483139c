import math

import pytest
from made_up import compared, evidence, healthy, rerun, summary, the_finding

from convcheck.judge.checks.kernels import check_kernels
from convcheck.judge.evidence import Purpose
from convcheck.trace.events import Modules, Unprobed

FAILS = [("kernel-mismatch", 3, "head", "failure")]
SUSPECT = [("kernel-mismatch", 3, "head", "silent suspect")]


def probed(precision="fp16", **errors):
    return healthy(precision).with_probes(Modules(step=3, modules=[compared("first"), compared("head", **errors)]))


def judge_kernels(run, **options):
    return summary(check_kernels(evidence(run, **options)))


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 5e-5), ("tf32", 2**-7), ("fp16", 2**-7), ("bf16", 2**-4)])
def test_an_output_may_be_as_far_off_as_its_format_explains(precision, limit):
    assert judge_kernels(probed(precision, output=limit * 0.99)) == []
    assert judge_kernels(probed(precision, output=limit * 1.01)) == FAILS


def test_the_finding_gives_the_limit():
    finding = the_finding(check_kernels(evidence(probed(output=0.5, compiled=True))))
    assert finding.expected == "up to 0.78%"
    assert all(x in finding.seen for x in ("output of head (Linear)", "compiled alone", "50%"))


def test_an_output_that_is_not_finite_is_left_to_another_check():
    assert judge_kernels(probed(output=math.inf)) == []


@pytest.mark.parametrize(("error", "expected"), [(0.0077, []), (0.0079, SUSPECT), (0.24, SUSPECT), (0.26, FAILS)])
def test_a_gradient_alone_fails_only_if_it_is_far_off(error, expected):
    assert judge_kernels(probed(gradient=error)) == expected


@pytest.mark.parametrize(("slope", "expected"), [(0.0049, []), (0.0051, SUSPECT)])
def test_backward_must_agree_with_finite_differences(slope, expected):
    assert judge_kernels(probed(slope=slope)) == expected


@pytest.mark.parametrize(("in_reference", "expected"), [(0.0024, SUSPECT), (0.0026, [])])
def test_a_backward_that_is_wrong_in_the_reference_too_is_meant(in_reference, expected):
    assert judge_kernels(probed(slope=0.3), reference=probed("fp32", slope=in_reference)) == expected


@pytest.mark.parametrize(("in_autocast", "severity"), [(True, "failure"), (False, "silent suspect")])
def test_stale_weights_have_no_step_since_their_start_is_not_measured(in_autocast, severity):
    fresh, stale = probed(stale=0.0019), probed(stale=0.002)
    fresh.at(2).in_autocast = stale.at(2).in_autocast = in_autocast
    assert judge_kernels(fresh) == []
    assert judge_kernels(stale) == [("stale-weights", None, "head", severity)]


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ({"graphs": 0}, []),
        ({"compile_requested": 1, "graphs": 1}, []),
        ({"compile_requested": 1, "graphs": 0}, [("compile-not-applied", 4, None, "failure")]),
        ({"compile_requested": 1, "graphs_unseen": "torch moved its counters"}, [("compile-not-applied", "due")]),
    ],
)
def test_torch_compile_must_compile_a_graph(notes, expected):
    run = healthy()
    for record in run.since(4):
        record.notes = notes
    assert judge_kernels(run) == expected


def test_only_a_mismatch_with_the_fp32_copy_depends_on_the_dtype():
    findings = [the_finding(check_kernels(evidence(probed(**{x: 0.9})))) for x in ("output", "gradient", "slope")]
    assert [x.depends_on_dtype for x in findings] == [True, True, False]


def test_modules_are_judged_from_the_probe_rerun():
    def judged(*probes):
        own, probe_rerun = healthy(), healthy()
        own.probes, probe_rerun.probes = [], list(probes)
        return judge_kernels(own, reruns=[rerun(Purpose.PROBES, probe_rerun)])

    assert judged(*probed(output=0.5).probes) == FAILS
    assert judged(Unprobed(probe="modules", step=1, reason="it raised", rerun=False)) == [("kernel-mismatch", "due")]
    sharded = Unprobed(probe="modules", step=1, reason="it is sharded", rerun=False, due=False)
    assert judged(sharded) == [("kernel-mismatch", "not checked")]


def test_a_module_with_no_fp32_form_is_named():
    run = healthy().with_probes(Modules(step=1, modules=[], raised={"gate": "KeyError"}))
    assert judge_kernels(run) == [("kernel-mismatch in gate", "not checked")]


def wrong_gradients():
    return healthy().multiply("gradients", 2, since=6, only=["first.weight", "first.bias"])


def test_a_compiled_model_that_departs_where_the_eager_one_does_not():
    eager = [rerun(Purpose.EAGER, healthy())]
    assert judge_kernels(healthy(), reruns=eager) == []
    assert judge_kernels(wrong_gradients(), reruns=eager) == [("kernel-mismatch", 6, "first.bias", "failure")]
    assert judge_kernels(healthy().multiply("loss", math.nan, since=9), reruns=eager) == [
        ("kernel-mismatch", 9, None, "failure")
    ]


@pytest.mark.parametrize(
    "eager", [wrong_gradients(), healthy().multiply("loss", math.nan, since=9), healthy("fp16", skipped=range(5, 15))]
)
def test_the_compiler_is_not_to_blame_if_eager_mode_fails_too(eager):
    assert judge_kernels(wrong_gradients(), reruns=[rerun(Purpose.EAGER, eager)]) == []
