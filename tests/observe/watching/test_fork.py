"""Nothing that runs in the disposable fork reaches the job, and the job does not wait for it."""

import errno
import os
import socket
import sqlite3
import time
import uuid
from pathlib import Path

import numpy as np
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


def test_native_code_cannot_change_a_database(run, tmp_path):
    """SQLite takes the fork's /dev/null for an empty database, and would leave a journal that erases the real one."""
    database = sqlite3.connect(tmp_path / "log.db")
    database.executescript("pragma synchronous=off; create table log(x); insert into log values(1);")
    assert (
        run(lambda: database.executescript("create table other(x); begin; insert into other values(2)") and 1)()
        == "None"
    )
    assert [x.name for x in tmp_path.iterdir()] == ["log.db"]
    assert database.execute("select x from log").fetchall() == [(1,)]


def test_shared_memory_can_be_read_but_not_written(run, tmp_path):
    counts = np.memmap(tmp_path / "counts", np.int64, "w+", shape=1)
    counts[0] = 7
    assert (run(counts.item)(), run(lambda: counts.fill(8) or "written")(), counts[0]) == ("7", "None", 7)


@pytest.mark.parametrize(
    "work", [lambda: socket.socket().fileno(), lambda: os.kill(os.getppid(), 0) or "signalled"], ids=["socket", "kill"]
)
def test_the_fork_reaches_no_other_process(run, work):
    assert run(work)() == "None"


def test_nothing_runs_in_a_fork_that_cannot_be_confined(run, monkeypatch):
    monkeypatch.setattr("convcheck.sandbox.seccomp.BY_NUMBER", {})
    assert run(lambda: "worked")() == "None"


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
    monkeypatch.setenv("MARK", mark := str(uuid.uuid4()))

    def hang():
        os.execv("/bin/sleep", ["sleep", "600"])

    def count_hanging():
        return sum((x.info["environ"] or {}).get("MARK") == mark for x in psutil.process_iter(["environ"]))

    report = run(hang)
    assert report() == "None"
    Cli.until(lambda: not count_hanging())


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
