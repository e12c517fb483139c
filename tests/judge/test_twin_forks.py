"""Twins that are forked after a program's set-up must be the twins that launches of their own would give."""

import pytest

from convcheck.api.check import CheckRequest, check_command
from convcheck.api.first_look import Program
from convcheck.judge.progress import Progress
from convcheck.runner.machine import Placement
from convcheck.suite.schema import SuiteFile

TWINS = 4
PROGRAM = """\
import os, random, sys, threading, numpy, torch
print(file=open("launches", "a"))
kind, launched = sys.argv[1], os.getpid()

class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(64, 16) + random.random() + float(numpy.random.default_rng().random())

with open("scales", "wb") as file:
    file.write(bytes(range(128, 256)) * 8)
scales = open("scales", "rb", buffering=0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 4))
if kind == "thread":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
batches = torch.utils.data.DataLoader(Noise(), None, num_workers=int(kind == "worker"))
for step, x in zip(range(8 if kind == "ends" else 100), batches):
    if kind == "open_file":
        x = x * scales.read(1)[0] / 128
    if step == 3 and os.getpid() != launched:
        assert kind != "fork_crashes"
        if kind == "fork_hangs":
            threading.Event().wait()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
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
        [result] = check_command(request, out, Progress()).results.cases
        assert result.outcome == "passed", (result.reason, result.findings)
        traces = [(out / x / "trace-rank0.jsonl").read_bytes() for x in result.twin_folders[1:]]
        return traces, len((tmp_path / "launches").read_text()) - 2  # less the reference and the case

    return check


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "launches"),
    [
        ("worker", 2),
        ("open_file", TWINS),
        slow("ends", 2),
        slow("thread", TWINS),
        slow("fork_crashes", TWINS),
        slow("fork_hangs", TWINS),
    ],
)
def test_forks_save_launches_if_they_can_and_never_change_a_twin(twins_of, kind, launches):
    traces, launches_with_forks = twins_of(kind)
    assert (launches_with_forks, len(set(traces))) == (launches, TWINS)
    assert twins_of(kind, may_fork=False) == (traces, TWINS)
