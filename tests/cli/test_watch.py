"""`convcheck watch` leaves the job its streams, signals and exit code, and keeps its reports current."""

import json
import os
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest
from watched_jobs import PROGRAM

COUNTS_SIGNALS = """
import signal, sys, time
received = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
print("ready", flush=True)
while not received:
    time.sleep(0.01)
time.sleep(0.5)
print(*received)
sys.exit(9)
"""

OUTRUNS_ITS_FORK = """
import os, pathlib, signal, sys, time, torch
job, ending = os.getpid(), sys.argv[1]
signal.signal(signal.SIGCHLD, lambda *_: print("SIGCHLD", flush=True))
reader, writer = os.pipe()

class Model(torch.nn.Linear):
    def forward(self, x):
        if os.getpid() != job:
            while not os.path.exists("went on") or os.path.exists(f"/proc/{job}"):
                time.sleep(0.01)
        return super().forward(x).exp()  # the origin

def end():
    os.close(writer)
    assert os.read(reader, 1) == b""
    try:
        os.wait()
    except ChildProcessError:
        pathlib.Path("went on").touch()
    os.kill(job, signal.SIGKILL) if ending == "killed" else sys.exit(3)

model = Model(1, 1).share_memory()
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
torch.nn.init.ones_(model.weight)
for step in range(1, 8):
    loss = model(torch.tensor([1e3 if step == 6 else 1.0])).sum()
    if ending == "before backward" and not loss.isfinite():
        end()
    loss.backward()
    if ending == "before the update" and step == 6:
        end()
    optimizer.step()
    optimizer.zero_grad()
end()
"""


def start(cli, code, *arguments, **options):
    return cli.start("watch", "--", sys.executable, "-c", code, *arguments, **options)


def test_the_job_keeps_its_streams_environment_and_exit_code(cli):
    code = "import os, sys; print(input(), *sorted(os.environ)); print('own', file=sys.stderr); sys.exit(7)"
    watch = [sys.executable, "-m", "convcheck", "watch", "--"]
    plain, watched = (
        subprocess.run([*x, sys.executable, "-c", code], input="typed", cwd=cli.folder, capture_output=True, text=True)
        for x in ([], watch)
    )
    assert watched.returncode == 7
    added = set(watched.stdout.split()) ^ set(plain.stdout.split())
    assert added - {"PYTHONPATH"} == {"CONVCHECK_WATCH", "CONVCHECK_WATCH_EVERY"}
    assert watched.stderr.startswith("own\nconvcheck: No step was sampled") and "torch.optim" in watched.stderr
    assert cli.results()["job"]["outcome"] == "error"


@pytest.mark.parametrize(("send", "name"), [(os.killpg, "SIGINT"), (os.kill, "SIGTERM"), (os.kill, "SIGUSR1")])
def test_a_signal_reaches_the_job_once(cli, send, name):
    process = start(cli, COUNTS_SIGNALS, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    send(process.pid, signal.Signals[name])
    done = cli.finish(process)
    assert (done.returncode, done.stdout.splitlines()[0]) == (9, name)


def test_an_ignored_signal_stays_ignored_and_a_fatal_one_is_fatal(cli):
    code = "import os, signal; os.kill(os.getpid(), signal.SIGINT); os.kill(os.getpid(), signal.SIGTERM)"
    process = start(cli, code, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert cli.finish(process).returncode == -signal.SIGTERM
    assert "signal 15" in cli.results()["job"]["reason"]


@pytest.mark.parametrize("victim", ["parent", "companion"])
def test_the_job_outlives_convcheck(cli, victim):
    process = start(cli, "import os; print(os.getpid(), flush=True); print(input()); exit(5)")
    job = int(process.stdout.readline())
    (companion,) = (x for x in psutil.Process(process.pid).children() if x.pid != job)
    (process if victim == "parent" else companion).kill()
    done = cli.finish(process, "still here")
    assert done.stdout.startswith("still here\n")
    assert done.returncode == (-signal.SIGKILL if victim == "parent" else 5)


@pytest.mark.parametrize(
    "ending", ["killed", *(pytest.param(x, marks=pytest.mark.slow) for x in ("before backward", "before the update"))]
)
def test_the_job_does_not_wait_for_the_origin_of_its_inf(cli, ending):
    """The repeated forward pass cannot run until the job has gone on and ended."""
    (cli.folder / "job.py").write_text(OUTRUNS_ITS_FORK)
    done = cli.finish(cli.start("watch", "--", sys.executable, "job.py", ending))
    assert done.returncode == (-signal.SIGKILL if ending == "killed" else 3)
    assert done.stdout.startswith("convcheck: FAILED non-finite at step 6")
    assert "`exp` in Model" in done.stdout and "# the origin" in done.stdout
    cli.until(
        lambda: str(cli.folder) not in [x.info["cwd"] for x in psutil.process_iter(["cwd"]) if x.pid != os.getpid()]
    )


STEPS_AFTER_A_SKIP = """
import torch
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).exp()  # the origin
model = Model(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
torch.nn.init.ones_(model.weight)
for step in range(1, 15):
    optimizer.zero_grad()
    loss = model(torch.tensor([1e3 if step == 11 else 1.0])).sum()
    if loss.isfinite():
        loss.backward()
    optimizer.step()
"""


def test_a_skipped_batch_has_its_own_step_if_the_optimizer_is_still_called(cli):
    (cli.folder / "job.py").write_text(STEPS_AFTER_A_SKIP)
    done = cli.finish(cli.start("watch", "--", sys.executable, "job.py"))
    assert "non-finite at step 11" in done.stdout and "# the origin" in done.stdout


def test_the_orphans_of_the_job_are_adopted_and_reaped(cli):
    code = "import os; os.system('sleep 600 > /dev/null 2>&1 & echo $!'); input(); exit(5)"
    process = start(cli, code)
    orphan = psutil.Process(int(process.stdout.readline()))
    cli.until(lambda: orphan.ppid() == process.pid)
    orphan.kill()
    cli.until(lambda: not psutil.pid_exists(orphan.pid))
    assert cli.finish(process, "\n").returncode == 5


def test_an_unusable_folder_costs_only_the_watching(cli):
    (cli.folder / "convcheck-out").mkdir()
    (cli.folder / "convcheck-out" / "results.json").write_text("mine")
    done = cli.finish(start(cli, "exit(4)"))
    assert (done.returncode, len(done.stdout.splitlines())) == (4, 1)
    assert "runs unwatched" in done.stdout
    assert (cli.folder / "convcheck-out" / "results.json").read_text() == "mine"


def test_a_command_that_cannot_start_is_a_usage_error(cli):
    done = cli.finish(cli.start("watch", "--", "python train.py"))
    assert done.returncode == 2
    assert "'python train.py' cannot be started" in done.stdout


def test_an_old_torch_costs_one_line(cli):
    (cli.folder / "torch.py").write_text("__version__ = '1.13'")
    done = cli.finish(start(cli, "import torch; print('trained')"))
    unwatched, trained, _ = done.stdout.splitlines()
    assert (done.returncode, trained) == (0, "trained")
    assert "runs unwatched" in unwatched


def test_a_finding_is_printed_once_and_the_reports_are_whole_when_everything_is_killed(cli):
    shutil.copy(PROGRAM, cli.folder)
    out, secret = cli.folder / "convcheck-out", "hf_" + "aB3" * 12
    job = [
        sys.executable,
        "long_job.py",
        "forget_unscale",
        "fp16",
        "steps=99",
        "at=13",
        "do=input()",
        f"--token={secret}",
    ]
    process = cli.start("watch", "--every", 4, "--", *job, "scale=4096", start_new_session=True)
    cli.until(lambda: (out / "results.json").exists() and cli.results()["job"]["steps"] == 12)
    cli.until(lambda: "sampled steps of at least 12" in (out / "report.html").read_text())
    os.killpg(process.pid, signal.SIGKILL)
    printed = process.communicate()[0]
    assert printed.count("convcheck: FAILED clip-before-unscale at step 1") == printed.count("convcheck:") == 1
    assert "clip_grad_norm_(model.parameters(), 1.0)" in printed
    assert json.loads((out / "results.json").read_text())["interrupted"]
    assert ElementTree.parse(out / "junit.xml").getroot().get("failures") == "1"
    assert not [x for x in out.rglob("*") if x.is_file() and secret.encode() in x.read_bytes()]
    (out / "report.html").unlink()
    assert cli("report").returncode == 0
    assert all(f"<h3>{x}" in (out / "report.html").read_text() for x in ("Loss gap", "Worst local", "Headroom"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "arguments", "model"),
    [("with_transformers.py", ["out", "--bf16"], "model"), ("with_lightning.py", ["bf16-mixed"], "trainer.model")],
)
def test_a_framework_trains_the_same_weights(cli, monkeypatch, program, arguments, model):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # on a busy machine, a tiny program's threads mostly wait for each other
    code = f"""
import hashlib, runpy, torch
globals().update(runpy.run_path({str(PROGRAM.with_name(program))!r}))
tensors = [*{model}.state_dict().values(), torch.get_rng_state()]
open("checksums", "a").write(hashlib.sha256(b"".join(x.numpy().tobytes() for x in tensors)).hexdigest() + " ")
"""
    job = [sys.executable, "-c", code, *arguments]
    subprocess.run(job, cwd=cli.folder, check=True)
    done = cli.finish(cli.start("watch", "--every", 8, "--", *job))
    plain, watched = (cli.folder / "checksums").read_text().split()
    assert plain == watched
    assert done.stdout.count("convcheck:") == done.stdout.count("convcheck: no finding") == 1
    assert cli.results()["job"]["loss_gap"]
