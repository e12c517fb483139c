"""Twins that are forked after a program's set-up must be the twins that launches of their own would give."""

import pytest

from convcheck.api.check import CheckRequest, check_command
from convcheck.api.first_look import Program
from convcheck.judge.progress import Progress
from convcheck.runner.local import detect_guard_level
from convcheck.runner.machine import Placement
from convcheck.sandbox.policy import Level
from convcheck.suite.schema import SuiteFile

TWINS = 4
PROGRAM = """\
import concurrent.futures, os, queue, random, shutil, sys, threading, numpy, torch
print(file=open("launches", "a"))
kind, launched = sys.argv[1], os.getpid()

class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(64, 16) + random.random() + float(numpy.random.default_rng().random())

os.mkdir("data")
with open("data/scales", "wb") as file:
    file.write(bytes(range(128, 256)) * 8)
scales = open("data/scales", "rb", buffering=0)
with concurrent.futures.ThreadPoolExecutor() as pool:
    pool.submit(print)
if kind == "real_database":
    database = open("launches", "r+")
if kind == "pipe":
    reader, writer = os.pipe()
    os.write(writer, scales.read())
    scales = open(reader, "rb", buffering=0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 4))
logged = queue.Queue(1 if kind == "thread" else 0)
if kind == "thread":
    threading.Thread(target=lambda: list(iter(logged.get, None)), daemon=True).start()
if kind == "threads_of_torch":
    torch.set_num_threads(2)
has_worker = kind == "worker"
batches = torch.utils.data.DataLoader(Noise(), None, num_workers=int(has_worker), persistent_workers=has_worker)
next(iter(batches))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
if os.path.exists("checkpoints/last.pt"):
    model.load_state_dict(torch.load("checkpoints/last.pt"))
for step, x in zip(range(8 if kind == "ends" else 100), batches):
    x = x * scales.read(1)[0] / 128
    logged.put(step)
    if kind == "overwrites":
        x, file = x * float(open("rate").read()), open("rate", "w")
        with file:
            file.write(str(1 + step / 10))
    if step == 2:
        os.mkdir("checkpoints")
        torch.save(model.state_dict(), "checkpoints/last.pt")
        if kind == "moves_a_folder":
            os.rename("data", "old")
    if step == 3 and os.getpid() != launched:
        assert kind != "fork_crashes"
        if kind == "fork_hangs":
            threading.Event().wait()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
shutil.rmtree("data")
"""


@pytest.fixture
def twins_of(tmp_path, monkeypatch):
    """Return a function that checks a kind of program, and gives its twins' traces and how many launches they took."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("convcheck.api.first_look.SuiteFile", lambda **keys: SuiteFile(**keys | {"preload": True}))
    monkeypatch.setattr("convcheck.api.first_look.FirstLook.find_preload", lambda look: ["torch._dynamo"])
    monkeypatch.setattr("convcheck.judge.experiments.twins.count_twins_needed", lambda _, made: min(made + 1, TWINS))
    (tmp_path / "train.py").write_text(PROGRAM)

    def check(kind, may_fork=True):
        if not may_fork:
            monkeypatch.setattr("convcheck.judge.experiments.twins.may_fork_twins", lambda _: False)
        (tmp_path / "launches").write_text("")
        program, out = Program(["python", "train.py", kind], writable=["launches"]), tmp_path / f"out-{may_fork}"
        request = CheckRequest(program, ["bf16"], steps=8, placement=Placement("cpu", jobs=2, threads=1))
        progress, remarks = Progress(), []
        progress.remark = remarks.append
        [result] = check_command(request, out, progress).results.cases
        assert result.outcome == "passed", (result.reason, result.findings)
        traces = [(out / x / "trace-rank0.jsonl").read_bytes() for x in result.twin_folders[1:]]
        launches = len((tmp_path / "launches").read_text()) - 2  # less the reference and the case
        assert sum("starts it again" in x for x in remarks) == (may_fork and launches > 2)
        return traces, launches

    return check


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "launches"),
    [
        ("worker", 2),
        ("pipe", TWINS),
        slow("ends", 2),
        slow("thread", 2),
        slow("threads_of_torch", TWINS),
        slow("real_database", TWINS),
        slow("moves_a_folder", TWINS),
        slow("fork_crashes", TWINS),
        slow("fork_hangs", TWINS),
    ],
)
def test_forks_save_launches_if_they_can_and_never_change_a_twin(twins_of, kind, launches):
    traces, launches_with_forks = twins_of(kind)
    assert (launches_with_forks, len(set(traces))) == (launches, TWINS)
    assert twins_of(kind, may_fork=False) == (traces, TWINS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This machine allows neither")
@pytest.mark.parametrize("interception", [True, False])
def test_files_are_restored_without_overlays_too_and_the_real_ones_stay(twins_of, monkeypatch, tmp_path, interception):
    level = Level(overlays=False, interception=interception and detect_guard_level().interception)
    monkeypatch.setattr("convcheck.runner.local.detect_guard_level", lambda: level)
    (tmp_path / "rate").write_text("1")
    traces, launches = twins_of("overwrites")
    assert (launches, twins_of("overwrites", may_fork=False)) == (2, (traces, TWINS))
    assert ((tmp_path / "rate").read_text(), (tmp_path / "checkpoints").exists()) == ("1", False)
