"""A program that hangs before its first step."""

from convcheck.runner.job import Job
from convcheck.runner.local import LocalExecutor
from convcheck.trace.watch import Watch


def test_it_is_said_where_the_program_waits_and_where_its_log_is(tmp_path, monkeypatch):
    (tmp_path / "waits.py").write_text(
        "import sys, threading\nprint('logging in with', sys.argv[2])\nthreading.Event().wait()\n"
    )
    said = []

    def tell(words):
        said.append(words)
        executor.close()

    executor = LocalExecutor(1, [], tell)
    job = Job([["python", "waits.py", "--token", "Zq8vW3xLk9Tt"]], str(tmp_path), Watch(steps=1), is_command=True)
    monkeypatch.setattr("convcheck.runner.local._SLOW_START_SECONDS", 7.0)
    assert executor.run(job, tmp_path / "out").status == "cancelled"
    (words,) = said
    for part in ("waits.py:3, in wait()", "logging in with [--token]", str(tmp_path / "out/rank0.log"), "--timeout"):
        assert part in words


def test_check_announces_its_launches_and_ends_at_the_timeout(cli, tmp_path):
    (tmp_path / "waits.py").write_text("import time\ntime.sleep(1000)\n")
    done = cli("check", "--timeout", "2s", "--writable", "cache", "--", "python", "waits.py")
    assert done.returncode == 3
    assert done.stdout.index("about 25 times") < done.stdout.index("timed out after 2 s")
    assert 'waits.py", line 2' in done.stdout
    assert cli.results()["fp32"]["seconds"] >= 2
    assert "--writable cache --timeout 2 " in cli.results()["fp32"]["reproduce"]
    assert cli("check", "--timeout", "soon", "--", "python", "waits.py").returncode == 2
