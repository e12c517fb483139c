"""A real run from a late checkpoint. tests/api/test_reference_trial.py has the rules on made-up runs."""

import runpy

from convcheck.baseline import learning
from convcheck.judge.record import record
from convcheck.judge.verdict import judge


def test_a_resumed_optimizer_scheduler_and_scaler_raise_no_alarm(lab, fewer_twins, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["late.py", str(tmp_path / "late.pt")])
    runpy.run_path(str(lab.programs / "late.py"))
    command = ["python", "late.py", str(tmp_path / "late.pt"), "resume"]
    case = {"name": "fp16", "command": command, "precision": "fp16"}
    jobs = lab.jobs(steps=10, reference={"command": command, "force_fp32": True}, cases=[case])
    baseline = record(jobs)
    assert not any(fall.is_clear for fall in learning.falls(baseline.signals).values())
    result = judge(jobs, baseline, jobs.suite.cases[0], strict=True)
    assert (result.outcome, result.findings, result.not_checked) == ("passed", [], [])
    scales = [step.scale for step in jobs.run(jobs.suite.cases[0]).ranks[0].steps]
    assert scales == [4096] * 5 + [8192] * 5  # the scaler grows by the count that it restored
