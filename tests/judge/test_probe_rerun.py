"""Which cases get a probe rerun, and what it is asked to do."""

import pytest
from made_up import away, evidence, healthy
from made_up_investigations import investigation

from convcheck.judge.evidence import Purpose, Rerun
from convcheck.judge.experiments.reruns import ProbeRerun
from convcheck.judge.probe_rerun import run_probes, shadow_variation
from convcheck.trace.events import Unprobed


def deferring(rerun=True):
    return healthy().with_probes(Unprobed(probe="headroom", step=1, reason="why", rerun=rerun))


def requested(trace, to_last_step=False, last_step_that_finishes=None):
    """Return the length, the probed steps, the compared steps and the shadowed steps of each run, and their errors."""
    runs = []

    def rerun(variation):
        plan = variation.probes
        runs.append((variation.steps, plan.steps, plan.module_steps, plan.shadow_steps))
        if last_step_that_finishes is None or not plan.module_steps:
            return Rerun(Purpose.PROBES, [healthy(steps=variation.steps)])
        steps = min(variation.steps, last_step_that_finishes)
        return Rerun(Purpose.PROBES, [healthy(steps=steps)], problem="it exited")

    reruns = run_probes(rerun, trace, shadow_variation(trace, logs_all=True), to_last_step)
    return runs, [x.problem for x in reruns]


@pytest.mark.parametrize(
    ("run", "case", "is_needed"),
    [
        (healthy(), {}, False),
        (healthy(), {"command": ["python", "train.py"]}, True),
        (healthy("bf16"), {"precision": "bf16"}, True),
        (healthy("bf16"), {}, True),  # declared as fp32, but computing in bf16
        (deferring(), {}, True),
        (deferring(rerun=False), {}, False),
        (healthy().multiply("loss", away(20), since=8), {}, True),
    ],
)
def test_only_a_healthy_fp32_case_of_the_built_in_trainer_needs_no_probe_rerun(run, case, is_needed):
    assert (
        ProbeRerun().is_needed(investigation(evidence(run, precision=case.get("precision", "fp32")), **case))
        == is_needed
    )


def test_one_run_serves_the_shadow_step_the_modules_and_the_deferred_probes():
    assert requested(healthy()) == ([(3, [], [1, 3], [1, 3])], [None])
    assert requested(healthy(), to_last_step=True) == ([(20, [], [1, 20], [1, 3])], [None])
    assert requested(deferring()) == ([(20, [1, 20], [1, 20], [1, 3])], [None])


def test_a_compiled_case_shares_the_rerun_of_its_eager_equal(lab):
    cases = {"eager": {}, "compiled": {"compile": "xla"}, "other": {"channels_last": True}}
    listed = [{"name": name, "precision": "bf16", **keys} for name, keys in cases.items()]
    jobs = lab.jobs(recipe={"model": "convnet"}, cases=listed)

    def job_for(name, trace):
        made, planned = investigation(evidence(trace, precision="bf16")), []

        def rerun(purpose, variation, case):
            planned.append(jobs.of(case, variation))
            return Rerun(purpose, [trace])

        made.jobs, made.case, made.rerun = jobs, jobs.suite.case(name), rerun
        ProbeRerun().run(made)
        (job,) = planned
        return job

    shared = job_for("compiled", deferring())
    assert (shared.key, shared.watch.probes.steps) == (job_for("eager", healthy("bf16")).key, [1, 20])
    assert job_for("other", healthy("bf16")).watch.probes.steps == []


def test_a_program_that_exits_after_a_probe_keeps_its_shadow_step_and_each_step_that_was_recorded():
    runs, errors = requested(healthy(), to_last_step=True, last_step_that_finishes=1)
    assert runs[1:] == [(3, [], [], [1, 3]), (1, [], [1], []), (20, [], [20], [])]
    assert errors == [None, None, "it exited"]


@pytest.mark.parametrize(
    ("steps", "precision", "gap_steps"),
    [(40, "bf16", range(33, 41)), (20, "fp8", range(16, 21)), (6, "bf16", [4, 5, 6]), (20, "fp32", [])],
)
def test_the_loss_gap_is_measured_in_the_last_steps(steps, precision, gap_steps):
    variation = shadow_variation(healthy(steps=steps), logs_all=True, precision=precision)
    assert (variation.probes.gap_steps, variation.steps) == (list(gap_steps), max(gap_steps, default=3))
