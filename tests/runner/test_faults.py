"""Whatever dies, the reports hold what had finished and no process is left."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from junitparser import JUnitXml

import convcheck
from convcheck.baseline import store

# It leaves a daemon behind, records its supervisor's pid, and never ends.
HANG = """sh -c 'setsid sleep 1000 & echo $PPID > "$TEST_FOLDER/signs/hung"; sleep 1000'"""
CRASH = "sh -c 'exit 7'"  # a case that finishes without the cost of importing torch


@pytest.fixture
def start_hung_run(cli, project, tmp_path):
    """Starts a run, and returns it once one case has been reported and the other hangs."""

    def has_reported():
        if not (tmp_path / "convcheck-out" / "summary.md").exists():  # the last report to be written
            return False
        quick = cli.results()["quick"]
        return quick["outcome"] == "passed" or "code 7" in quick["reason"]

    def start(quick=CRASH):
        (tmp_path / "signs").mkdir()
        project({"quick": quick, "stuck": HANG}, writable="signs", preload=[])
        process = cli.start("run", "mlp.yaml", "--jobs", 2)
        cli.until(lambda: (tmp_path / "signs/hung").exists() and has_reported())
        return process

    return start


def test_ctrl_c_reports_what_had_passed(cli, start_hung_run, tmp_path):
    process = start_hung_run("python mlp.py")
    process.send_signal(signal.SIGINT)
    done = cli.finish(process)
    assert (done.returncode, cli.processes()) == (130, [])
    assert "1 passed, 1 error" in done.stdout
    assert (tmp_path / "convcheck-out" / "report.html").exists()
    assert {name: case["outcome"] for name, case in cli.results().items()} == {"quick": "passed", "stuck": "error"}
    junit = JUnitXml.fromfile(str(tmp_path / "convcheck-out" / "junit.xml"))
    assert (junit.tests, junit.errors) == (2, 1)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)], ids=["TERM", "KILL"])
def test_a_signal_leaves_reports_and_no_process(cli, start_hung_run, tmp_path, number, code):
    process = start_hung_run()
    process.send_signal(number)
    assert cli.finish(process).returncode == code
    if number == signal.SIGTERM:
        assert cli.processes() == []
        assert (tmp_path / "convcheck-out" / "report.html").exists()
    cli.until(lambda: not cli.processes())
    results = cli.results()
    assert "code 7" in results["quick"]["reason"] and results["stuck"]["outcome"] == "error"
    junit = JUnitXml.fromfile(str(tmp_path / "convcheck-out" / "junit.xml"))
    assert (junit.tests, junit.errors) == (2, 2)


def test_a_killed_supervisor_is_an_error_and_a_second_run_cannot_share_the_folder(cli, start_hung_run, tmp_path):
    hung = start_hung_run()
    second = cli("run", "mlp.yaml")
    assert (second.returncode, "Another convcheck" in second.stdout) == (2, True)
    assert "code 7" in cli.results()["quick"]["reason"]
    os.kill(int((tmp_path / "signs/hung").read_text()), signal.SIGKILL)
    assert cli.finish(hung).returncode == 3
    assert "supervises this run was killed" in cli.results()["stuck"]["reason"]
    cli.until(lambda: not cli.processes())


def test_a_full_disk(cli, project, tmp_path):
    project({"first": "python mlp.py", "second": "python mlp.py seed=0"})
    small = tmp_path / "small"
    small.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", str(small)]
    mounted = bool(shutil.which("mount")) and subprocess.run(mount, capture_output=True).returncode == 0

    def limit() -> None:  # without the right to mount, a limit on file size fails the same writes
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    try:
        done = cli("run", "mlp.yaml", "--out", small, **({} if mounted else {"preexec_fn": limit}))
        assert done.returncode == 3
        assert ("disk is full" if mounted else "File too large") in done.stdout
        assert json.loads((small / "results.json").read_text())["exit_code"] != 0
        assert cli.processes() == []
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", str(small)], check=True)


KILLED_REFRESH = """
import os, pathlib, sys, convcheck
from convcheck.baseline import store
from convcheck.judge import record
record.record = lambda jobs: store.read(pathlib.Path("new.json"))
def kill_at_rename(event, args):
    if event == "os.rename" and str(args[1]).endswith("mlp.json"):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_at_rename)
convcheck.refresh("mlp.yaml", device="cpu")
"""


@pytest.mark.slow
def test_a_refresh_killed_as_it_writes_leaves_the_old_baseline(lab, project, monkeypatch, tmp_path):
    suite, path = project({"fp32": "python mlp.py"}), tmp_path / "baselines" / "mlp.json"
    old, new = path.read_text(), lab.baseline()
    (tmp_path / "new.json").write_text(store.dumps(new))
    assert subprocess.run([sys.executable, "-c", KILLED_REFRESH], cwd=tmp_path).returncode == -signal.SIGKILL
    assert path.read_text() == old

    # The dead process has left no lock behind, and two refreshes at once take turns.
    monkeypatch.setattr("convcheck.judge.record.record", lambda jobs: new)
    with ThreadPoolExecutor() as pool:
        both = pool.map(lambda out: convcheck.refresh(suite, device="cpu", out=tmp_path / out), "ab")
    assert [refreshed.reason for (refreshed,) in both] == [None, None]
    assert path.read_text() == store.dumps(new) != old
    assert list(path.parent.iterdir()) == [path]
