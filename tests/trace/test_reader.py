import pytest

from convcheck.core.errors import RunError
from convcheck.trace import writer
from convcheck.trace.reader import read_trace


def append(path, kind, **fields):
    with path.open("a") as stream:
        writer.append(stream, kind, **fields)


@pytest.fixture
def path(tmp_path):
    path = writer.trace_file(tmp_path, 0)
    append(path, "start", format=writer.FORMAT, rank=0, world=1, step=0)
    append(path, "step", step=1, loss=float("inf"))
    return path


def test_a_line_cut_by_a_kill_is_left_out(path):
    path.write_text(path.read_text() + '{"kind":"step","step":2,"lo')
    assert [step.loss for step in read_trace(path).steps] == [float("inf")]


def test_damage_is_reported_with_its_line(path):
    append(path, "step", step="two")
    with pytest.raises(RunError, match=r"jsonl:3: the trace is damaged"):
        read_trace(path)


def test_a_newer_format_is_refused(path):
    append(path, "start", format=writer.FORMAT + 1, rank=0, world=1, step=1)
    with pytest.raises(RunError, match="Upgrade convcheck"):
        read_trace(path)
