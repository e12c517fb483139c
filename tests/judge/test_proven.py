"""Real runs in which a pass could hide a fault: behind `intended:` or `expect:`, or because a check did not run."""

import shlex
from pathlib import Path

import pytest
from chosen_experiments import only_experiments

import convcheck
from convcheck.judge.coverage import list_unchecked_parts
from convcheck.judge.evidence import Evidence
from convcheck.judge.experiments.reference import Replay
from convcheck.judge.experiments.reruns import ProbeRerun, SameAs
from convcheck.judge.experiments.twins import ConfirmDeparture
from convcheck.report.stored import Stored
from convcheck.suite.schema import Case
from convcheck.trace.events import Modules
from convcheck.trace.reader import read_run

NO_MATMUL = """
import sys, torch
torch.manual_seed(0)
users, items = torch.nn.Embedding(20, 4), torch.nn.Embedding(20, 4)
model = torch.nn.ModuleList([users, items])
dtype = torch.bfloat16 if "cast" in sys.argv else torch.float32
def score(a, b):
    return (users(a).to(dtype) * items(b).to(dtype)).sum(1).float()
score = torch.compile(score, backend="aot_eager") if "compiled" in sys.argv else score
optimizer = torch.optim.SGD(model.parameters(), 0.3)
for step in range(30):
    loss = (score(*torch.randint(20, (2, 256))) - 1).pow(2).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


def causes(findings):
    return [finding.cause for finding in findings]


@pytest.mark.parametrize(
    ("words", "precision", "cause"),
    [
        ("", "bf16", "precision-not-applied"),
        ("compiled", "bf16", "precision-not-applied"),
        ("cast", "bf16", None),
        ("cast compiled", "bf16", None),
        ("cast", "fp32", "kernel-mismatch"),
    ],
)
@only_experiments(ProbeRerun)
def test_precision_is_checked_in_a_program_with_no_matmul(lab, words, precision, cause):
    (lab.programs / "no_matmul.py").write_text(NO_MATMUL)
    reference, suite = "python no_matmul.py", {"steps": 6, "must_learn": False}
    no_twins = lab.baseline(reference, formats=[], **suite)
    result = lab.judge(f"{reference} {words}", reference, suite, no_twins, precision=precision)
    assert (result.cause if cause else result.findings, result.reason) == (cause or [], None)
    assert not result.has_matmuls


@only_experiments()
def test_a_case_with_little_of_its_work_in_the_declared_precision_warns(lab):
    fp32_middle = "bare.middle = torch.autocast('cpu', enabled=False)(lambda x: Net.middle(bare, x.float()))"
    result = lab.mlp(f'bf16 at=1 "do={fp32_middle}"')
    assert (result.outcome, causes(result.warnings)) == ("passed", ["precision-not-applied"])
    assert "19%" in result.warnings[0].seen


@only_experiments()
def test_an_intended_difference_that_is_absent_excuses_no_fault(lab):
    result = lab.mlp("fp16 unscale_twice", intended=["mode", "data", "starting-weights"])
    assert (result.cause, result.intended) == ("gradient-scale", [])
    assert len(result.notes_of("intent")) == 3


@only_experiments()
def test_the_bands_apply_until_an_intended_difference_takes_effect(lab, fewer_twins):
    healthy = lab.mlp("bn stay_in_eval", intended=["mode"])
    assert (healthy.outcome, [x.check for x in healthy.not_checked]) == ("passed", ["curve after step 5"])
    assert (healthy.banded_steps, causes(healthy.warnings)) == (5, ["no-bands"])
    assert lab.mlp("bn stay_in_eval weight=3", intended=["mode"]).outcome == "failed"


@only_experiments()
def test_intended_data_excuse_different_targets(lab):
    assert lab.mlp("at=3 'do=targets.copy_((targets + 1) % 4)'", intended=["data"]).outcome == "passed"


@only_experiments()
def test_intended_data_do_not_excuse_a_loss_summed_over_micro_batches(lab):
    assert lab.mlp("parts=2 summed", intended=["data"]).cause == "gradient-scale"


@only_experiments()
def test_an_intended_frozen_tensor_does_not_excuse_another_that_loses_its_gradient(lab):
    result = lab.mlp("frozen at=9 'do=bare.head.bias.requires_grad_(False)'", intended=["parameters"])
    assert (result.cause, result.failures[0].step) == ("missing-gradient", 9)


@only_experiments()
def test_a_case_with_no_bands_warns_and_under_strict_is_an_error(lab):
    result = lab.mlp("seed=1", intended=["starting-weights"])
    assert (result.outcome, causes(result.findings)) == ("passed", ["no-bands"])
    strict = lab.mlp("seed=1", intended=["starting-weights"], strict=True)
    assert (strict.outcome, "--strict" in strict.reason) == ("error", True)


@pytest.mark.parametrize(
    ("words", "intended"), [("lr=0", "schedule"), ("lr=1e-7", "schedule"), ("clip=1e-14", "clipping")]
)
@only_experiments(Replay)
def test_a_case_with_an_intended_difference_must_still_learn(lab, words, intended):
    assert lab.mlp(words, intended=[intended]).cause == "no-progress"


def test_expect_hides_no_later_crash(lab):
    result = lab.mlp("held_out=nan at=12 do=1/0", expect="non-finite")
    assert (result.outcome, "ZeroDivisionError" in result.reason) == ("error", True)


def test_a_crash_that_is_the_expected_failure_stays_visible(lab):
    result = lab.mlp("fp16 reloaded", expect="stale-optimizer")
    assert (result.outcome, causes(result.findings)) == ("passed", ["stale-optimizer", "ended-early"])


@only_experiments()
def test_failures_behind_an_expected_one_stay_visible(lab):
    result = lab.mlp("fp16 autocast_off held_out=nan", expect="precision-not-applied")
    assert (result.outcome, causes(result.failures)) == ("passed", ["precision-not-applied", "non-finite"])


@only_experiments(SameAs)
def test_same_as_hides_no_crash(project, tmp_path):
    suite = project({"crash": "python mlp.py at=5 do=1/0", "same": {"command": "python mlp.py", "same_as": "crash"}})
    (result,) = convcheck.run(suite, k="same", device="cpu", out=tmp_path / "out").cases
    assert (result.outcome, "ZeroDivisionError" in result.reason) == ("error", True)


@pytest.mark.parametrize(
    ("code", "check"),
    [
        ("convcheck.log = lambda **_: None", "held_out_loss"),
        ("sys.modules['convcheck.observe.probes.headroom'].measure = None", "gradient-underflow"),
    ],
)
@only_experiments()
def test_a_check_that_should_have_run_is_a_warning_and_under_strict_an_error(lab, code, check):
    result = lab.mlp(f'fp16 at=2 "do={code}"')
    assert (result.outcome, causes(result.findings)) == ("passed", ["not-checked"])
    assert [x.check for x in result.not_checked if x.due] == [check]
    strict = lab.mlp(f'fp16 at=2 "do={code}"', strict=True)
    assert (strict.outcome, check in strict.reason) == ("error", True)


@pytest.mark.parametrize("asked_in", ["schedule.step", "scaler.scale"])
def test_a_program_that_counts_its_forward_passes_does_not_notice_the_probes(lab, asked_in):
    counting = (
        f"calls, original = [], {asked_in}\n"
        "def forward(self, x): calls.append(self.training); return x * 1\n"
        "def checked(*args): assert sum(calls) == step, 'miscounted'; return original(*args)\n"
        f"Gate.forward, {asked_in} = forward, checked"
    )
    result = lab.judge(shlex.join(["python", "mlp.py", "bf16", "at=1", f"do={counting}"]))
    assert (result.outcome, result.findings, result.probe_folders) == ("passed", [], [])
    (trace,) = read_run(Path(result.folder))
    assert [x.step for x in trace.probed(Modules) if "gate" in [y.name for y in x.modules]] == [1, 20]


@pytest.mark.slow
def test_training_after_the_last_judged_step_is_listed_as_not_checked(lab):
    result = lab.mlp("at=2 'do=critic = nn.Linear(3, 2); later = torch.optim.SGD(critic.parameters())'")
    assert [x.check for x in result.not_checked] == ["a further model, Linear (8 parameters)"]
    assert result.notes_of("stopped")
    # test_uploads.py shows that a real script is stopped together with its first program.
    script = Case(name="script", command="sh -c 'python mlp.py && python second_stage.py'")
    stopped = Evidence(lab.watch("python mlp.py", steps=20).ranks, lab.baseline(), "fp32")
    assert [x.check for x in list_unchecked_parts(script, stopped, False)] == ["the rest of the shell script"]


def test_an_exception_in_convcheck_is_not_blamed_on_the_program(lab):
    """The exception is reported even if the program would have caught it."""
    broken = "sys.modules['convcheck.observe.recording.optimizers'].measure_changes = None"
    code = f"{broken}; sys.excepthook = lambda *_: os._exit(0)"
    result = lab.mlp(f'at=3 "do={code}"', expect="curve")
    assert result.outcome == "error"
    assert "convcheck/observe/recording/optimizers.py:" in result.reason
    assert "mlp.py" not in result.reason


@pytest.mark.parametrize("code", ["x @ x", "loss.backward()", "nn.utils.clip_grad_norm_()", "torch.optim.SGD([])"])
def test_an_exception_that_only_passes_through_convcheck_is_blamed_on_the_program(lab, code):
    assert "code 1" in lab.mlp(f'at=3 "do={code}"').reason


@only_experiments(ConfirmDeparture)
def test_a_plot_shows_the_departure_that_was_judged(lab, project, tmp_path):
    """The jump at step 9 happens only if the loss has exactly these bits, so other rounding shows it to be chance."""
    loss = read_run(Path(lab.mlp("fp16").folder))[0].steps[7].loss
    chance = f"loss.item() == {loss!r} and bare.head.weight.data.mul_(2)"
    fault = "bare.head.bias.register_hook(lambda x: x * (9 if step > 14 else 1))"
    suite = project({"x": {"command": f"python mlp.py fp16 at=9 'do={chance}; {fault}'", "precision": "fp16"}})
    results = convcheck.run(suite, device="cpu", out=tmp_path / "out")
    evidence = Stored(tmp_path / "out").evidence(results.suites[0], results.cases[0])
    assert evidence.comparison.first.step == results.cases[0].findings[0].step == 15
    page = (tmp_path / "out" / "report.html").read_text()
    assert ("first out of band, step 15" in page, "first out of band, step 9" in page) == (True, False)


@only_experiments()
def test_a_metric_may_have_any_name(lab):
    result = lab.mlp(r'''at=2 "do=convcheck.log(**{'a\\udc80 \\U0001f600': 1})"''')
    assert (result.outcome, [x.check for x in result.not_checked]) == ("passed", ["a\\udc80 \U0001f600"])
