"""Whole verdicts on made-up runs, for the logic that chooses reruns and weighs them. Nothing is trained."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import made_up

from convcheck.judge.verdict import judge
from convcheck.runner.job import Ending, Run


def healthy_reference(run_plan):
    """Return a healthy fp32 run, which skips the steps that a replay tells it to."""
    return made_up.healthy(skipped=[x.step for x in run_plan.interventions.replay if x.skipped])


def judge_made_up(lab, program, reference=healthy_reference, baseline=None, **case):
    """Judge an fp16 case. `program` and `reference` take the `RunPlan` of a job, and return its run of 20 steps."""

    runs = {}

    def get(job, folder):
        if job.key not in runs:
            runs[job.key] = (program if job.stages == [["program"]] else reference)(job.run_plan)
        run = runs[job.key]
        return Run(job, folder, Ending("finished"), [replace(run, records=run.records[: job.run_plan.steps])])

    machine = copy.copy(lab.machine)
    machine.runs = SimpleNamespace(get=get, adopt=lambda job, run: runs.update({job.key: run.ranks[0]}))
    case = {"name": "case", "command": "program", "precision": "fp16", **case}
    jobs = replace(lab.jobs(reference={"command": "reference"}, cases=[case]), machine=machine)
    return judge(jobs, baseline or made_up.baseline(), jobs.suite.cases[0])
