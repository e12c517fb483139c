"""A program that hangs before its first step."""

import pytest
from command_line import Cli

from convcheck.runner import local
from convcheck.runner.job import Job
from convcheck.trace.run_plan import RunPlan

# It runs under `python -S`, and so can shorten the observer's interval before it starts the observer itself.
WAITS = """import sys, threading; from convcheck.observe import process
process._SECONDS_BETWEEN_LINE_REPORTS = 0.2; print('logging in with', sys.argv[2]); process.prepare()
sys.path.append("site-packages"); {last}
"""


@pytest.mark.parametrize(
    ("last", "place"), [("threading.Event().wait()", "in wait()"), ("import slow", "importing slow.")]
)
def test_it_is_said_where_the_program_waits_and_where_its_log_is(tmp_path, repository, monkeypatch, last, place):
    said, describe = [], local._describe_slow_start

    def describe_once_it_waits(*arguments):
        Cli.until(lambda: place in describe(*arguments))
        return describe(*arguments)

    def tell(words):
        said.append(words)
        executor.close()

    monkeypatch.setattr(local, "_SLOW_START_SECONDS", 0.1)
    monkeypatch.setattr(local, "_describe_slow_start", describe_once_it_waits)
    (tmp_path / "waits.py").write_text(WAITS.format(last=last))
    (tmp_path / "site-packages/slow").mkdir(parents=True)
    (tmp_path / "site-packages/slow/__init__.py").write_text("import threading; threading.Event().wait()")
    command = ["python", "-S", "waits.py", "--token", "Zq8vW3xLk9Tt"]
    job = Job([command], str(tmp_path), RunPlan(steps=1), env={"PYTHONPATH": str(repository)}, is_command=True)
    executor = local.LocalExecutor(1, [], tell)
    assert executor.run(job, tmp_path / "out").status == "cancelled"
    (words,) = said
    for part in (f"waits.py:3, {place}", "logging in with [--token]", str(tmp_path / "out/rank0.log"), "`timeout:`"):
        assert part in words


def test_check_announces_its_launches_and_ends_at_the_timeout(cli, tmp_path):
    (tmp_path / "waits.py").write_text("import time\ntime.sleep(1000)\n")
    done = cli("check", "--timeout", "2s", "--writable", "cache", "--", "python", "waits.py")
    assert done.returncode == 3
    assert done.stdout.index("will start your program about") < done.stdout.index("timed out after 2 s")
    assert 'waits.py", line 2' in done.stdout
    assert cli.results()["fp32"]["seconds"] >= 2
    assert "--writable cache --timeout 2 " in cli.results()["fp32"]["reproduce"]
    assert cli("check", "--timeout", "soon", "--", "python", "waits.py").returncode == 2
