"""Which runs get a probe rerun, and what it is asked to do."""

import pytest
from made_up import evidence, healthy
from made_up_investigations import investigation

from convcheck.judge.evidence import Purpose, Rerun
from convcheck.judge.experiments.reruns import ProbeRerun
from convcheck.judge.probe_rerun import has_deferred_probes, run_probes
from convcheck.trace.events import Unprobed
from convcheck.trace.run_plan import ProbePlan, ShadowPlan
from convcheck.trace.shadow_events import Shadowed

PLAN = ProbePlan([1, 20], module_steps=[1, 20], shadow=ShadowPlan(20, 0.02))


def shadowed(*probes):
    return healthy("bf16").with_probes(Shadowed(step=1, operators=1), *probes)


def giving_up(probe, rerun=True):
    return Unprobed(probe=probe, step=1, reason="why", rerun=rerun)


def requested(trace, last_step_that_finishes=None):
    """Return each run's length, probed steps, compared steps and whether it is shadowed, and the runs' errors."""
    runs = []

    def rerun(variation):
        plan = variation.probes
        runs.append((variation.steps, plan.steps, plan.module_steps, plan.shadow is not None))
        if last_step_that_finishes is None or not plan.steps:
            return Rerun(Purpose.PROBES, [healthy(steps=variation.steps)])
        steps = min(variation.steps, last_step_that_finishes)
        return Rerun(Purpose.PROBES, [healthy(steps=steps)], problem="it exited")

    reruns = run_probes(rerun, trace, PLAN)
    return runs, [x.problem for x in reruns]


@pytest.mark.parametrize(
    ("run", "is_needed"),
    [
        (shadowed(), False),
        (shadowed(giving_up("headroom")), True),
        (shadowed(giving_up("headroom", rerun=False)), False),
        (shadowed(giving_up("shadow")), True),
        (healthy("bf16").with_probes(giving_up("shadow", rerun=False)), False),
        (healthy("bf16"), True),  # it was repeated without the shadow step
    ],
)
def test_only_a_run_that_could_not_carry_a_probe_needs_the_rerun(run, is_needed):
    assert has_deferred_probes(run, PLAN) == is_needed


def test_the_rerun_has_the_shadow_step_only_if_the_own_run_did_not():
    assert requested(shadowed(giving_up("headroom"))) == ([(20, [1, 20], [], False)], [None])
    assert requested(shadowed(giving_up("shadow"))) == ([(20, [1, 20], [1, 20], True)], [None])


def test_a_compiled_case_uses_the_own_run_of_its_eager_equal(lab):
    cases = {"eager": {}, "compiled": {"compile": "xla"}, "other": {"compile": "xla", "channels_last": True}}
    listed = [{"name": name, "precision": "bf16", **keys} for name, keys in cases.items()]
    jobs = lab.jobs(recipe={"model": "convnet"}, cases=listed)

    def job_for(name):
        made, planned = investigation(evidence(shadowed(giving_up("shadow")), precision="bf16")), []

        def rerun(purpose, variation, case):
            planned.append(jobs.of(case or made.case, variation))
            return Rerun(purpose, [shadowed()])

        made.jobs, made.case, made.rerun = jobs, jobs.suite.case(name), rerun
        ProbeRerun().run(made)
        (job,) = planned
        return job

    assert job_for("compiled").key == jobs.of(jobs.suite.case("eager")).key
    assert job_for("other").run_plan.interventions.eager


def test_a_program_that_exits_after_a_probe_keeps_its_shadow_step_and_each_step_that_was_recorded():
    runs, errors = requested(shadowed(giving_up("shadow")), last_step_that_finishes=1)
    assert runs[1:] == [(20, [], [], True), (1, [1], [1], False), (20, [20], [20], False)]
    assert errors == [None, None, "it exited"]
