"""Files stored by earlier releases, and programs written for them, still work. See README.md for their origin."""

import contextlib
import io
import json
import re
import runpy
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest
from chosen_experiments import only_experiments
from junitparser import JUnitXml

from convcheck.baseline import store
from convcheck.history import records
from convcheck.judge.experiments.reference import Replay

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/interface.txt")))
def release(request, tmp_path):
    shutil.copytree(HERE / request.param, tmp_path, dirs_exist_ok=True)
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def run_program(path, folder):
    """Runs a Python file in this process, and returns the lines that it prints."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue().splitlines()


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, inner in items for place, leaf in leaves(inner, (*path, key)).items()}


def test_no_name_has_gone(release):
    # The first releases also listed each field's position, which is not part of the interface.
    released = re.sub(r"(?m)^(field \w+) \d+", r"\1", (release / "interface.txt").read_text()).splitlines()
    assert set(released) - set(run_program(HERE / "interface.py", release)) == set()


def test_its_baseline_opens_whole(release):
    # A secret's hash is dropped on purpose, and the fingerprint follows.
    stored = json.loads(re.sub(r"sha256:\w+", "[secret]", (release / "baseline.json").read_text()))
    stored["fingerprint"] = store.fingerprint(stored["definition"])
    rewritten = json.loads(store.dumps(store.read(release / "baseline.json")))
    assert rewritten | {key: stored[key] for key in ("format", "checksum")} == stored


def test_its_output_folder_renders_and_loses_nothing(release, cli):
    out = release / "out"
    stored = leaves(json.loads((out / "results.json").read_text()))
    for path in ("report.html", "junit.xml", "summary.md", "runs/released/halved/plot.png"):
        (out / path).unlink()
    rendered = cli("report", "out")
    assert "FAILED released::halved  gradient-scale at step 1" in rendered.stdout
    assert "Half-precision kernels summed in fp32." in rendered.stdout
    assert stored.items() <= leaves(json.loads((out / "results.json").read_text())).items()
    page = (out / "report.html").read_text()
    assert ("first out of band, step 1" in page, "fp32, replayed" in page) == (True, True)
    assert (out / "runs/released/halved/plot.png").read_bytes().startswith(b"\x89PNG")
    (suite,) = JUnitXml.fromfile(str(out / "junit.xml"))
    assert (suite.tests, suite.failures, suite.errors) == (3, 1, 1)


def test_its_command_judges_alike_against_its_baseline_and_over_its_output(release, cli):
    then = cli.results("out")
    assert cli("run", "suite.yaml", "--device", "cpu", "--out", "out").returncode == 1
    for name, now in cli.results("out").items():
        old = then.pop(name)
        assert old.keys() <= now.keys()
        for key in ("outcome", "precision", "ran_as", "skipped_steps", "reproduce", "folder"):
            assert now[key] == old[key]
        for old_finding, finding in zip(old["findings"], now["findings"], strict=True):
            assert old_finding.keys() <= finding.keys()
            assert (finding["cause"], finding["step"]) == (old_finding["cause"], old_finding["step"])
    assert not then


@pytest.mark.parametrize("release", ["486845a"], indirect=True)
@only_experiments(Replay)
def test_its_history_opens_whole_and_goes_on(release, cli):
    stored = [json.loads(path.read_text()) for path in sorted((release / "nights").glob("*.json"))]
    for old, record in zip(stored, records.read_all(release / "nights"), strict=True):
        assert leaves(old["cases"]).items() <= leaves([asdict(entry) for entry in record.cases]).items()
    cli("run", "suite.yaml", "--device", "cpu", "--history", "nights")
    nights = records.read_all(release / "nights")
    assert len({(entry.case, entry.definition, entry.outcome) for night in nights for entry in night.cases}) == 3
    assert re.search(r"released::halved +failed +FFF", cli("history", "nights").stdout)


@only_experiments(Replay)
def test_its_program_prints_the_same_verdicts(release):
    def without_messages(lines):
        return [re.sub(r"( \d+ failure) .+", r"\1", line) for line in lines]

    released = (release / "program.txt").read_text().splitlines()
    assert without_messages(run_program(release / "program.py", release)) == without_messages(released)
