"""Nothing that runs in the disposable fork reaches the job, and the job does not wait for it."""

import errno
import os
import time
from pathlib import Path

import psutil
import pytest
import torch
from command_line import Cli

from convcheck.observe.watching import fork


@pytest.fixture
def run(tmp_path_factory):
    """Start a fork, and return a function that waits for its report."""

    def start(work, prepare=lambda: None):
        report = tmp_path_factory.mktemp("fork") / "report"
        fork.start_in_fork(prepare, work, lambda result: report.symlink_to(str(result)))
        return lambda: Cli.until(report.is_symlink) or str(report.readlink())

    return start


def test_only_the_result_leaves_the_fork(run, tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        assert run(lambda: log.write(b"again"))() == "5"
    assert run(lambda: (tmp_path / "new").write_text("again"))() == "None"
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("log", "")]


def test_the_job_waits_for_the_preparation_and_not_for_the_work(run):
    stage = torch.zeros(()).share_memory_()
    report = run(lambda: Cli.until(lambda: stage == 2) or "worked", prepare=lambda: time.sleep(0.1) or stage.fill_(1))
    assert stage == 1
    stage.fill_(2)
    assert report() == "worked"


def test_the_fork_is_killed_first_if_memory_runs_out(run):
    assert run(lambda: int(Path("/proc/self/oom_score_adj").read_text()))() == "1000"


def test_a_hang_is_ended(run, monkeypatch):
    monkeypatch.setattr(fork, "FORK_SECONDS", 2)
    pid = torch.tensor(0).share_memory_()
    run(lambda: (pid.fill_(os.getpid()), time.sleep(600)))
    Cli.until(pid.item)

    def has_ended():
        try:
            return psutil.Process(pid.item()).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    Cli.until(has_ended)


def test_a_start_that_hangs_is_given_up(run, monkeypatch):
    monkeypatch.setattr(fork, "_SECONDS_TO_START", 0.1)
    children = psutil.Process().children()
    assert run(lambda: "worked", prepare=lambda: time.sleep(600))() == "None"
    assert set(psutil.Process().children()) <= set(children)


def test_an_interrupted_start_leaves_no_child_and_is_reported(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    children, reports = psutil.Process().children(), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "waitid", interrupt)
        fork.start_in_fork(lambda: time.sleep(600), lambda: "worked", reports.append)
    assert reports == [None]
    assert set(psutil.Process().children()) <= set(children)


def test_a_fork_that_cannot_start_is_reported(run, monkeypatch):
    def refuse():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(os, "fork", refuse)
    assert run(lambda: "worked")() == "None"
