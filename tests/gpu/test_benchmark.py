"""How `python -m benchmarks.gpu` spends its budget, and what it keeps. The parts are replaced, so no GPU is needed."""

import time
import zipfile

import pytest

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import parts, results
from benchmarks.gpu.parts import Outcome, Setting


class Bench:
    """Runs the benchmark on a made-up clock, with parts that take the given minutes."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.setup, self.now, self.started = folder, "a card", 0, []
        monkeypatch.setattr(benchmark, "time", self)
        monkeypatch.setattr(benchmark, "detect", lambda device: None)
        monkeypatch.setattr(benchmark, "describe_setup", lambda hardware: self.setup)
        self.parts = {}
        for module in (benchmark, results):
            monkeypatch.setattr(module, "PARTS", self.parts)

    def monotonic(self):
        return self.now

    def add(self, name, minutes=1, error=None):
        def part(setting):
            self.started.append(name)
            if error:
                raise error
            (setting.folder / "report.html").write_text(name)
            self.now = min(self.now + 60 * minutes, setting.deadline)
            return Outcome("cut off" if self.now == setting.deadline else "passed", [f"table of {name}"])

        self.parts[name] = part

    def run(self, *arguments):
        self.started, began = [], self.now
        code = benchmark.main(["--budget", "10", "--out", str(self.folder), *arguments])
        assert self.now - began + parts.SECONDS_TO_STOP < 600
        return code, self.started

    def section(self, name):
        return (self.folder / "gpu-results.md").read_text().split(f"## {name}\n")[1].split("##")[0]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_each_command_goes_on_where_the_last_one_stopped(bench, capsys):
    for name in "abcd":
        bench.add(name, minutes=4)
    assert bench.run() == (3, ["a", "b", "c"])
    assert "Still to run: c d" in capsys.readouterr().out
    assert "cut off" in bench.section("c") and "table of c" in bench.section("c")
    assert bench.run() == (0, ["c", "d"])
    assert all("passed" in bench.section(name) for name in "abcd")
    assert bench.run() == (0, [])
    assert len(list(bench.folder.iterdir())) == 3
    with zipfile.ZipFile(bench.folder / "gpu-reports.zip") as archive:
        assert [archive.read(x) for x in archive.infolist()] == [b"a", b"b", b"c", b"c", b"d"]


def test_a_part_that_breaks_or_never_fits_fails_and_blocks_no_other(bench):
    bench.add("endless", minutes=60)
    bench.add("broken", error=ValueError("the reason"))
    bench.add("last")
    assert bench.run() == (1, ["endless"])
    assert bench.run() == (1, ["broken", "last"])
    assert "table of endless" in bench.section("endless") and "the reason" in bench.section("broken")


def test_a_table_from_before_a_kill_or_from_other_source_is_not_shown(bench):
    for name in "abc":
        bench.add(name)
    assert bench.run("a", "b") == (0, ["a", "b"])
    bench.add("a", error=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        bench.run("a")
    assert ["table" in bench.section(name) for name in "ab"] == [False, True]

    bench.add("a")
    bench.setup = "the card, after a fix"
    bench.run("a")
    assert ["table" in bench.section(name) for name in "ab"] == [True, False]
    assert bench.run() == (0, ["c", "b"])


def test_a_damaged_file_is_not_overwritten(bench, capsys):
    (bench.folder / "gpu-results.json").write_text("[1")
    assert bench.run() == (2, [])
    assert "damaged" in capsys.readouterr().err and (bench.folder / "gpu-results.json").read_text() == "[1"


def test_a_command_that_is_cut_off_keeps_its_output(tmp_path, monkeypatch):
    setting = Setting(tmp_path, tmp_path / "log.txt", time.monotonic() + 600, small=False)
    wait = parts.subprocess.Popen.wait

    def expire_after_output(process, timeout=None):
        while timeout and timeout > parts.SECONDS_TO_STOP:
            if setting.log.read_text().endswith("\nso far\n"):
                raise parts.subprocess.TimeoutExpired("python", timeout)
            time.sleep(0.01)
        return wait(process, timeout)

    monkeypatch.setattr(parts.subprocess.Popen, "wait", expire_after_output)
    # Like convcheck, the program sets its own handler. A shell's background job starts with SIGINT ignored.
    code = "import signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "try: print('so far'); time.sleep(1000)\nexcept KeyboardInterrupt: print('reported')"
    assert parts.run_python(setting, "-c", code) == (130, ["so far", "reported"])
