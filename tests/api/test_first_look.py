import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
from made_up import healthy

from convcheck.api.first_look import FirstLook
from convcheck.runner.job import Ending, Run
from convcheck.trace.usage import Usage


@pytest.mark.parametrize(
    ("cannot_load", "changes_training", "preload"),
    [
        (None, None, ["solver", "vision"]),
        ("solver", None, ["scipy", "vision"]),
        (None, "vision", []),
        (None, "torch", None),
    ],
)
def test_a_library_that_cannot_be_preloaded_does_not_rule_out_forks(
    lab, tmp_path, cannot_load, changes_training, preload
):
    def get(job, folder):
        trace = healthy(steps=3).multiply("loss", 2 if changes_training in ["torch", *job.preload] else 1)
        failed = {name: "refused" for name in job.preload if name == cannot_load}
        return Run(job, folder, Ending("finished", failed_imports=failed, not_preloaded="".join(failed)), [trace])

    Usage(imports=["solver", "vision"], dependencies={"solver": ["scipy"], "vision": ["PIL"]}).save(tmp_path)
    machine = copy.copy(lab.machine)
    machine.runs = SimpleNamespace(get=get)
    jobs = replace(lab.jobs(reference={"command": "x"}, cases=[{"name": "x", "command": "x"}]), machine=machine)
    first = Run(jobs.of(jobs.suite.cases[0]), tmp_path, Ending("finished", can_fork=True), [healthy(steps=3)])
    assert FirstLook(jobs, first).find_preload() == preload
