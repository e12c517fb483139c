"""A real Ray cluster on loopback: a head with one CPU, and a second node that tests add and kill."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from convcheck import __version__
from convcheck.core.errors import UsageError
from convcheck.runner.job import Job, log_file
from convcheck.runner.ray import connect
from convcheck.trace.reader import read_run
from convcheck.trace.run_plan import RunPlan

pytest.importorskip("ray")

pytestmark = pytest.mark.slow
TRAIN = """
import os, torch
from shapes.width import WIDTH
print("forked" if "wave" in __import__("sys").modules else "fresh", __file__)
model = torch.nn.Linear(WIDTH, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    optimizer.zero_grad()
    model(torch.randn(8, WIDTH)).square().mean().backward()
    optimizer.step()
"""
# It records its node, its own id and that of a daemon it starts, and then waits to be released.
WAIT = """
(trap '' HUP TERM; exec sleep 600) &
echo "$NODE $$ $!" >> "$0/starts"
until [ -e "$0/release" ]; do sleep 0.1; done
echo "finished on $NODE"
"""
# `ray start` cannot join a node that listens on loopback only; Ray's test cluster can. It ends when its input does.
HOST = """
import json, os, signal, sys
from unittest.mock import patch
from ray.cluster_utils import Cluster
cluster = Cluster()
for line in sys.stdin:
    options, variables = json.loads(line)
    signal.signal(signal.SIGINT, signal.SIG_IGN if variables.get("IN_BACKGROUND") else signal.default_int_handler)
    with patch.dict(os.environ, variables):
        node = cluster.add_node(**options)
    pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
    print(json.dumps([cluster.address, pids]), flush=True)
os._exit(0)
"""


class Cluster:
    def __init__(self, home):
        self.home, self.nodes = home, {}
        # Without this file the head asks the clouds' metadata servers where it runs, even with usage reports off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or the head reports that reports are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "300",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.host = psutil.Popen([sys.executable, "-c", HOST], env=os.environ | variables, cwd=home, **pipes)

    def start(self, name, cpus=1, gpus=0, **variables):
        options = {"num_cpus": cpus, "num_gpus": gpus, "node_ip_address": "127.0.0.1", "dashboard_agent_listen_port": 0}
        options |= {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
        (self.home / name).mkdir()
        variables |= {"NODE": name, "TMPDIR": str(self.home / name)}
        print(json.dumps([options, variables]), file=self.host.stdin, flush=True)
        self.address, pids = json.loads(self.host.stdout.readline())
        self.nodes[name] = [psutil.Process(pid) for pid in pids]

    def processes(self, name):
        self.nodes[name] = family(self.nodes[name])  # remembered, since they may be orphans by the time they are killed
        return self.nodes[name]

    def kill(self, name):
        cut_power(family(self.nodes.pop(name)))

    def close(self):
        cut_power(family([self.host]))
        self.host.communicate()


def family(parents):
    processes = list(parents)
    for parent in parents:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += parent.children(recursive=True)
    return processes


def cut_power(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):  # stopped first, so that none sees another die
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    until(lambda: not any(is_alive(process.pid) for process in processes))


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def shell(script, cwd, **options):
    return Job([["sh", "-c", script, str(cwd)]], str(cwd), RunPlan(steps=1), writable=[str(cwd)], **options)


def starts(folder):
    lines = (folder / "starts").read_text().splitlines() if (folder / "starts").exists() else []
    return [(node, [int(pid) for pid in pids]) for node, *pids in map(str.split, lines)]


@pytest.fixture(scope="module")
def shared():
    """Holds the cluster and the executor that the tests share, and ends them afterwards."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "5")
        yield SimpleNamespace(stack=stack, cluster=None, executor=None)


@pytest.fixture
def cluster(shared):
    if not (shared.cluster and shared.cluster.nodes):  # this is the first test, or an earlier one killed the head
        shared.stack.close()
        home = shared.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, for Ray's sockets
        shared.cluster, shared.executor = shared.stack.enter_context(contextlib.closing(Cluster(Path(home)))), None
        shared.cluster.start("head")
    return shared.cluster


@pytest.fixture
def executor(shared, cluster):
    if shared.executor is None:
        shared.executor = shared.stack.enter_context(contextlib.closing(connect(cluster.address, "cpu", None)))
    return shared.executor


@pytest.fixture
def add_node(cluster):
    yield cluster.start
    for name in set(cluster.nodes) - {"head"}:
        cluster.kill(name)


@pytest.fixture
def threads(tmp_path):
    with ThreadPoolExecutor() as pool:
        yield pool
        (tmp_path / "release").touch()


def test_a_script_travels_once_and_its_trace_and_log_come_back(executor, cluster, tmp_path):
    project = tmp_path / "project"
    (project / "shapes").mkdir(parents=True)
    (project / "shapes" / "width.py").write_text("WIDTH = 4")
    (project / "train.py").write_text(TRAIN)
    job = Job([["{python}", "train.py"]], str(project), RunPlan(steps=3), may_fork=True, preload=["wave"])
    for folder in (tmp_path / "first", tmp_path / "second"):
        ending = executor.run(job, folder)
        assert ending.status == "finished", log_file(folder, 0).read_text()
        assert [len(trace.steps) for trace in read_run(folder)] == [3]
        assert log_file(folder, 0).read_text().startswith("forked")
        shutil.rmtree(project, ignore_errors=True)  # so the second run can only use the copy


@pytest.mark.parametrize(("death", "code"), [("exit 7", 7), ("kill -9 $$", -9)])
def test_a_job_that_crashes_by_itself_is_not_run_again(executor, tmp_path, death, code):
    ending = executor.run(shell(f'echo $NODE >> "$0/starts"; echo last words; {death}', tmp_path), tmp_path / "out")
    assert (ending.status, ending.code) == ("crashed", code)
    assert len(starts(tmp_path)) == 1
    assert log_file(tmp_path / "out", 0).read_text() == "last words\n"


def test_a_job_that_no_node_fits_does_not_wait(executor, tmp_path):
    ending = executor.run(shell("true", tmp_path, gpus=2), tmp_path / "out")
    assert ending.status == "unstarted"
    assert "offers 2 GPU(s)" in ending.detail


def test_ranks_share_cores_where_there_are_too_few(executor, tmp_path):
    assert executor.run(shell("echo $RANK", tmp_path, ranks=2, cores=2), tmp_path / "out").status == "finished"
    assert [log_file(tmp_path / "out", rank).read_text() for rank in (0, 1)] == ["0\n", "1\n"]


def test_a_missing_program_is_reported_by_the_users_path(executor, tmp_path):
    ending = executor.run(Job([["./absent"]], str(tmp_path), RunPlan(steps=1)), tmp_path / "out")
    assert ending.status == "unstarted"
    assert "`./absent`" in ending.detail and str(tmp_path) in ending.detail


def test_a_job_whose_worker_keeps_dying_is_given_up(executor, tmp_path):
    script = f'echo $NODE >> "$0/starts"; "{sys.executable}" -c "import psutil; psutil.Process($PPID).parent().kill()"'
    ending = executor.run(shell(f"{script}; sleep 600", tmp_path), tmp_path / "out")
    assert ending.status == "lost" and "3 times" in ending.detail
    assert len(starts(tmp_path)) == 3


def test_every_server_listens_on_loopback(executor):
    hosts = set()
    for process in family([psutil.Process()]):
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {x.laddr.ip for x in process.net_connections() if x.status == psutil.CONN_LISTEN}
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_cuda_is_refused_where_no_node_has_a_gpu(cluster):
    with pytest.raises(UsageError, match="no node of the Ray cluster offers a GPU"):
        connect(cluster.address, "cuda", None)


def test_a_wrong_token_is_reported(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with pytest.raises(UsageError, match=r"cannot be joined.*token"):
        connect(cluster.address, "cpu", None)


def test_the_job_of_a_killed_node_is_run_again_on_the_other(cluster, add_node, threads, tmp_path):
    add_node("doomed")
    with contextlib.closing(connect(cluster.address, "cpu", None)) as executor:
        assert (executor.slots, executor.hardware.cores, executor.hardware.device) == (2, 2, "cpu")
        runs = [threads.submit(executor.run, shell(WAIT, tmp_path), tmp_path / name) for name in "ab"]
        until(lambda: len(starts(tmp_path)) == 2)
        cluster.kill("doomed")
        (tmp_path / "release").touch()
        assert [run.result().status for run in runs] == ["finished", "finished"]
    assert sorted(node for node, _ in starts(tmp_path)) == ["doomed", "head", "head"]
    assert [log_file(tmp_path / name, 0).read_text() for name in "ab"] == ["finished on head\n"] * 2


def test_gpus_are_asked_for_and_their_loss_ends_the_wait(cluster, add_node, threads, tmp_path):
    add_node("gpus", cpus=2, gpus=2, CUDA_VISIBLE_DEVICES="5,7")  # Ray takes the count on trust
    with contextlib.closing(connect(cluster.address, "cpu", 2)) as executor:
        assert executor.slots == 2
        assert executor.run(shell("echo $NODE $CUDA_VISIBLE_DEVICES", tmp_path, gpus=2), tmp_path / "out").code == 0
        assert log_file(tmp_path / "out", 0).read_text() in ("gpus 5,7\n", "gpus 7,5\n")
        runs = [threads.submit(executor.run, shell(WAIT, tmp_path, gpus=2), tmp_path / name) for name in "ab"]
        [(_, pids)] = until(lambda: starts(tmp_path))
        # Only Ray's daemon dies, so what the job started is convcheck's to end.
        next(process for process in cluster.processes("gpus") if process.name() == "raylet").kill()
        for run in runs:
            assert run.result().status == "lost"
            assert "no remaining node" in run.result().detail
        until(lambda: not any(map(is_alive, pids)))
    assert len(starts(tmp_path)) == 1


def test_another_version_on_a_node_is_refused(cluster, executor, add_node, tmp_path):
    (tmp_path / "convcheck").mkdir()
    (tmp_path / "convcheck" / "__init__.py").write_text("__version__ = '0.0.1'")
    add_node("old", gpus=1, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="0")
    message = f"has convcheck 0.0.1, and this machine has {__version__}"
    with pytest.raises(UsageError, match=message):
        connect(cluster.address, "cpu", None)
    # This executor connected before the node joined.
    assert message in executor.run(shell("true", tmp_path, gpus=1), tmp_path / "out").detail


def test_close_silently_ends_running_and_waiting_jobs(cluster, add_node, threads, tmp_path, capfd):
    # A shell starts its background jobs with SIGINT ignored, and Ray's way to cancel a task then does nothing.
    add_node("deaf", gpus=1, IN_BACKGROUND="1", CUDA_VISIBLE_DEVICES="0")
    capfd.readouterr()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with contextlib.closing(connect(cluster.address, "cpu", None)) as executor:
        runs = [threads.submit(executor.run, shell(WAIT, tmp_path, gpus=1), tmp_path / "gpu")]
        until(lambda: starts(tmp_path))
        runs += [threads.submit(executor.run, shell(WAIT, tmp_path), tmp_path / name) for name in "ab"]
        until(lambda: len(starts(tmp_path)) == 2)
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert [(node, any(map(is_alive, pids))) for node, pids in starts(tmp_path)] == [("deaf", False), ("head", False)]
    assert [run.result().status for run in runs] == ["cancelled"] * 3
    assert executor.run(shell("true", tmp_path), tmp_path / "late").status == "cancelled"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("with_driver", [False, True])
def test_nothing_outlives_a_killed_convcheck(cluster, tmp_path, with_driver):
    program = f"""
from pathlib import Path
from convcheck.runner.ray import connect
from convcheck.runner.job import Job, RunPlan
job = Job({json.dumps(shell(WAIT, tmp_path).stages)}, ".", RunPlan(steps=1), writable=[{str(tmp_path)!r}])
connect({cluster.address!r}, "cpu", None).run(job, Path("out"))
"""
    before = set((cluster.home / "head").glob("convcheck-*"))
    with psutil.Popen([sys.executable, "-c", program], cwd=tmp_path, stdin=subprocess.DEVNULL) as convcheck:
        try:
            [(_, pids)] = until(lambda: starts(tmp_path))
            [driver] = convcheck.children()
            if with_driver:
                driver.kill()
        finally:
            convcheck.kill()
    until(lambda: not any(map(is_alive, [*pids, driver.pid])))
    until(lambda: set((cluster.home / "head").glob("convcheck-*")) <= before)
    assert len(starts(tmp_path)) == 1


def test_losing_the_head_ends_jobs_but_not_convcheck(cluster, executor, threads, tmp_path):
    """This test comes last, since a later one would have to start a new cluster."""
    run = threads.submit(executor.run, shell(WAIT, tmp_path), tmp_path / "out")
    until(lambda: starts(tmp_path))
    cluster.kill("head")
    assert run.result().status == "lost"
    assert "head" in executor.run(shell("true", tmp_path), tmp_path / "late").detail
