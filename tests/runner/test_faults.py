"""Whatever dies, the reports hold what had finished and no process is left."""

import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from junitparser import JUnitXml

from convcheck.baseline import store

# It leaves a daemon behind, says that it has started, and never ends.
HANG = (
    """python mlp.py at=3 "do=os.system('setsid sleep 1000 &'); """
    """open(os.environ['TEST_FOLDER'] + '/signs/hung', 'w').write(str(os.getppid())); time.sleep(1000)" """
)


@pytest.fixture
def hung(cli, project, tmp_path):
    """A run in which one case has been reported and the other hangs."""
    (tmp_path / "signs").mkdir()
    project({"quick": "python mlp.py", "stuck": HANG}, writable="signs")
    process = cli.start("run", "mlp.yaml", "--jobs", 2)
    report = tmp_path / "convcheck-out" / "summary.md"  # the last to be written
    cli.until(lambda: (tmp_path / "signs/hung").exists() and report.exists() and "1 passed" in report.read_text())
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal(cli, hung, tmp_path, number):
    hung.send_signal(number)
    done = cli.finish(hung)
    if number == signal.SIGKILL:
        cli.until(lambda: not cli.processes())
    else:
        assert (done.returncode, cli.processes()) == (130, [])
        assert "interrupted: 1 passed, 1 error" in done.stdout
        assert (tmp_path / "convcheck-out" / "report.html").exists()
    assert {name: case["outcome"] for name, case in cli.results().items()} == {"quick": "passed", "stuck": "error"}
    junit = JUnitXml.fromfile(str(tmp_path / "convcheck-out" / "junit.xml"))
    assert (junit.tests, junit.errors) == (2, 1)


def test_a_killed_worker_is_an_error_and_a_second_run_cannot_share_the_folder(cli, hung, tmp_path):
    second = cli("run", "mlp.yaml")
    assert (second.returncode, "Another convcheck" in second.stdout) == (2, True)
    assert cli.results()["quick"]["outcome"] == "passed"
    os.kill(int((tmp_path / "signs/hung").read_text()), signal.SIGKILL)
    assert cli.finish(hung).returncode == 3
    assert "Its worker was killed" in cli.results()["stuck"]["reason"]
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
        done = cli("run", "mlp.yaml", "--out", small, preexec_fn=None if mounted else limit)
        assert done.returncode == 3
        assert ("disk is full" if mounted else "File too large") in done.stdout
        assert json.loads((small / "results.json").read_text())["exit_code"] != 0
        assert cli.processes() == []
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", str(small)], check=True)


@pytest.mark.slow
def test_a_refresh_killed_as_it_writes_leaves_the_old_baseline(cli, project, tmp_path):
    project({"fp32": "python mlp.py"})
    path = tmp_path / "baselines" / "mlp.json"
    old = path.read_bytes()
    (tmp_path / "killer").mkdir()
    (tmp_path / "killer" / "sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename' and str(args[1]).endswith('mlp.json') "
        "and os.kill(os.getpid(), 9))\n"
    )
    assert (
        cli("baseline", "refresh", "mlp.yaml", "--yes", env={"PYTHONPATH": str(tmp_path / "killer")}).returncode == -9
    )
    assert path.read_bytes() == old
    cli.until(lambda: not cli.processes())

    both = [cli.start("baseline", "refresh", "mlp.yaml", "--yes", "--out", out) for out in ("a", "b")]
    assert [cli.finish(process).returncode for process in both] == [0, 0]
    assert store.read(path).steps == 20
    assert path.read_bytes() != old
    assert list(Path(path.parent).iterdir()) == [path]
