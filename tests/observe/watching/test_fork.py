"""Nothing that runs in the disposable fork reaches the job."""

import os
import time

import psutil

from convcheck.observe.watching import fork


def test_only_the_result_leaves_the_fork(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        assert fork.run_in_fork(lambda: log.write(b"again")) == 5
    assert fork.run_in_fork(lambda: (tmp_path / "new").write_text("again")) is None
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("log", "")]


def test_it_leaves_no_zombie():
    assert not psutil.pid_exists(fork.run_in_fork(os.getpid))


def test_a_hang_is_ended(monkeypatch):
    monkeypatch.setattr(fork, "_MAX_SECONDS", 1)
    assert fork.run_in_fork(lambda: time.sleep(60) or "woke") is None
