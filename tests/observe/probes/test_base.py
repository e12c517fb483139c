"""What every probe inherits."""

import re

import pytest
import torch

from convcheck.observe.probes.base import NeedsRerun, Probe
from convcheck.observe.recording.trace_file import TraceFile
from convcheck.trace.events import Measurement, Unprobed
from convcheck.trace.reader import read_run
from convcheck.trace.run_plan import Interventions, ProbePlan, RunPlan


class AnyProbe(Probe):
    name = "any"


def event_after(error, eager=False):
    events = []
    probe = AnyProbe(RunPlan(9, probes=ProbePlan([1, 9]), interventions=Interventions(eager=eager)), events.append)
    with probe.isolated(1):
        raise error
    assert not probe.is_due(9)
    (event,) = events
    return event


def test_an_exception_ends_the_probe_and_names_its_line():
    event = event_after(KeyError("x"))
    assert re.fullmatch(r"convcheck/observe/probes/base.py:\d+: KeyError: 'x'", event.reason)
    assert not event.rerun


@pytest.mark.parametrize(("eager", "rerun"), [(False, True), (True, False)])
def test_a_probe_asks_for_a_rerun_only_outside_one(eager, rerun):
    assert event_after(NeedsRerun("why"), eager).rerun == rerun


def test_a_probe_stays_due_until_it_is_done():
    probe = AnyProbe(RunPlan(9, probes=ProbePlan([2, 9])), print)
    assert [step for step in range(1, 5) if probe.is_due(step)] == [2, 3, 4]
    probe.mark_done(4)
    assert [step for step in range(5, 10) if probe.is_due(step)] == [9]


def test_recorded_numbers_reach_the_judge_without_an_event_of_their_own(tmp_path):
    trace = TraceFile(tmp_path)
    trace.open()
    AnyProbe(RunPlan(9), trace.write).record(3, {"head.weight": torch.tensor(2.5)})
    assert read_run(tmp_path)[0].probed(Measurement) == [Measurement(probe="any", step=3, values={"head.weight": 2.5})]


def test_training_goes_on_after_a_probe_breaks_inside_the_optimizers_step(lab):
    module = "sys.modules['convcheck.observe.probes.persistent_tensors']"
    (trace,) = lab.watch(f'python mlp.py bf16 at=1 "do={module}._collect_state = None"').ranks
    assert len(trace.applied) == 3
    assert {(x.probe, x.due, "TypeError" in x.reason) for x in trace.probed(Unprobed)} == {("lasting", True, True)}
