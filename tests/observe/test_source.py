"""Frames are told apart by their folders, so these tests use a real run to notice when a file has moved."""

import pytest

from convcheck.judge.jobs import Variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import Call
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import Shadowed

LIBRARY = """\
import torch
def clip(model):
    torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)
never_called = torch.compile(clip, backend="eager")  # as bitsandbytes does when it is imported
"""
PROGRAM = """\
import sys, torch
sys.path.insert(0, "vendor/dist-packages")
import clipping
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 9):
    if step == 3:
        for name in "abc":
            model.register_buffer(name, model.bias.data)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.ones(2, 4)).float().square().mean()
    loss.backward()
    if step == 5:
        clipping.clip(model)
    optimizer.step()
"""


@pytest.fixture(scope="module")
def trace(lab):
    (lab.programs / "vendor" / "dist-packages").mkdir(parents=True)
    (lab.programs / "vendor" / "dist-packages" / "clipping.py").write_text(LIBRARY)
    (lab.programs / "lines.py").write_text(PROGRAM)
    jobs = lab.jobs(steps=5, reference={"command": "python lines.py"})
    run = jobs.rerun("shadow", jobs.suite.reference, Variation(eager=True, probes=ProbePlan(shadow_steps=[2, 4, 5])))
    assert find_run_error(run) is None
    return run.ranks[0]


def test_a_call_is_attributed_to_the_programs_line(trace):
    assert (trace.models[0].built, trace.steps[0].calls["step"]) == (
        Call(source="lines.py:5", caller=None),
        Call(source="lines.py:16", caller=None),
    )


def test_a_librarys_call_also_names_the_line_that_called_the_library(trace):
    assert trace.steps[4].clips[0].call == Call(source="vendor/dist-packages/clipping.py:3", caller="lines.py:15")


def test_a_function_that_a_library_compiles_is_not_the_programs_request_to_compile(trace):
    assert "compile_requested" not in trace.notes


def test_the_observers_operators_are_not_counted_as_the_programs(trace):
    """From step 3 the observer has buffers to measure. In step 5 the program clips, through the observer's wrapper."""
    operators = {event.step: event.operators for event in trace.probed(Shadowed)}
    assert len(trace.steps[3].buffers) == 3
    assert 0 < operators[2] == operators[4] < operators[5]
