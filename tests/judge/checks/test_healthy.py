"""Real runs of each kind of program that must not raise an alarm."""

from pathlib import Path

import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments.reference import Replay
from convcheck.trace.events import Headroom, Modules
from convcheck.trace.reader import read_run
from convcheck.trace.shadow_events import Shadowed


def passing(result):
    assert (result.outcome, result.findings, result.reason) == ("passed", [], None)
    assert result.not_checked == []
    assert result.band_used < 1
    return result


def test_micro_batches_in_bf16(lab):
    """The parts of a bias's gradient nearly cancel."""
    passing(lab.mlp("bf16 parts=4"))


@pytest.mark.parametrize("words", ["bf16", "fp16 fused scale=4194304 workers=2"])
def test_batch_norm_and_dropout(lab, fewer_twins, words):
    """The bias before BatchNorm has a true gradient of zero, and Adam amplifies its noise."""
    passing(lab.mlp(f"bn {words}"))


@pytest.mark.parametrize(
    ("words", "graphs"), [("checkpoint=reentrant", 0), ("checkpoint=other", 0), ("compile=aot_eager", 2)]
)
def test_compiled_and_checkpointed_cases_keep_their_last_probes(lab, words, graphs):
    result = passing(lab.mlp(f"fp16 {words}"))
    (run,), (rerun,) = (read_run(Path(folder)) for folder in (result.folder, result.probe_folders[0]))
    assert [x.step for x in rerun.probed(Headroom)] == [1, 20]
    carrier = run if words == "checkpoint=other" else rerun
    assert [sorted({x.step for x in carrier.probed(kind)}) for kind in (Shadowed, Modules)] == [[1, 3], [1, 20]]
    # One graph trains and one evaluates, so observing has split neither.
    assert run.steps[-1].notes.get("graphs", 0) == graphs


def test_a_module_with_no_fp32_form_is_named(lab):
    result = lab.mlp("fp16 once_only", strict=True)
    assert (result.outcome, result.findings) == ("passed", [])
    assert [("gate" in x.check, "KeyError" in x.reason) for x in result.not_checked] == [(True, True)]


def test_fp32_is_said_to_be_bit_identical(lab):
    result = lab.mlp("")
    assert (result.outcome, result.findings, result.not_checked) == ("passed", [], [])
    assert any("identical" in note for note in result.notes)
    in_fp16 = lab.mlp("fp16")
    assert (in_fp16.outcome, in_fp16.findings, in_fp16.not_checked) == ("passed", [], [])
    assert not any("identical" in note for note in in_fp16.notes)


def test_ddp_with_micro_batches_and_an_overflow_on_one_rank(lab):
    result = lab.mlp("fp16 forked_ranks parts=2 spike=9")
    assert (result.outcome, result.findings, result.not_checked, result.skipped_steps) == ("passed", [], [], [9])


@only_experiments(Replay)
def test_a_schedule_that_advances_on_a_skip_is_only_a_warning(lab):
    result = lab.mlp("fp16 spike=9 eager_schedule")
    assert result.outcome == "passed"
    assert [(x.cause, x.severity) for x in result.findings] == [("schedule", "warning")]


@only_experiments(Replay)
def test_a_replay_takes_over_intended_differences(lab):
    result = lab.mlp("lr=0.02 decay=0.5 clip=0.1", intended=["schedule", "settings", "clipping"])
    assert (result.outcome, result.findings, bool(result.replay_folder)) == ("passed", [], True)


@only_experiments(Replay)
def test_a_tensor_that_is_meant_to_be_frozen(lab):
    assert lab.mlp("frozen", intended=["parameters"]).outcome == "passed"
    assert lab.mlp("frozen weight=1.1", intended=["parameters"]).cause == "gradient-scale"


@pytest.mark.parametrize("words", ["fp16 reversed", "fp16 guarded reversed"])
def test_two_optimizers_that_step_in_another_order(lab, fewer_twins, words):
    result = lab.judge(f"python two_groups.py {words}", "python two_groups.py", {"steps": 10})
    assert (result.outcome, result.findings, result.not_checked) == ("passed", [], [])


@pytest.mark.slow
def test_several_optimizers_and_losses(lab, fewer_twins):
    def judged(extra):
        return lab.judge(f"python two_optimizers.py {extra}", "python two_optimizers.py", {"must_learn": False})

    result = judged("fp16 overflow")
    assert (result.outcome, result.failures, bool(result.skipped_steps)) == ("passed", [], True)
    with only_experiments():
        assert judged("fp16 fault").cause == "gradient-scale"


@pytest.mark.slow
def test_closures(lab, fewer_twins):
    healthy = lab.judge("python closure.py bf16", "python closure.py")
    assert (healthy.outcome, healthy.findings) == ("passed", [])
    with only_experiments():
        assert lab.judge("python closure.py bf16 fault", "python closure.py").cause == "gradient-scale"


@pytest.mark.parametrize("words", ["fp16", "fp16 reports rebuilt"])
def test_hand_written_master_weights_and_scaler(lab, fewer_twins, words):
    result = lab.judge(f"python master_weights.py {words}", "python master_weights.py", {"steps": 14})
    assert (result.outcome, result.findings) == ("passed", [])
    assert result.skipped_steps[0] == 1
