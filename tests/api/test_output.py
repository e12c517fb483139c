"""--out removes only what convcheck wrote, and only once the arguments are good."""

from dataclasses import replace

import pytest
from chosen_experiments import only_experiments

import convcheck
from convcheck.api.output import claim_runs_folder
from convcheck.baseline import store
from convcheck.report.files import REPORTS
from convcheck.trace.run_plan import RunPlan


def files(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def suite(project):
    return project({"same": "python mlp.py"})


@pytest.mark.parametrize("name", REPORTS)
def test_a_foreign_file_under_a_reports_name_is_refused(suite, tmp_path, name):
    out = tmp_path / "results"
    out.mkdir()
    (out / name).write_text('{"accuracy": 0.93}')
    for argument, phrase in (("typo.yaml", "no such file"), (suite, f"{name}, which convcheck did not write")):
        with pytest.raises(convcheck.ConvcheckError, match=phrase):
            convcheck.run(argument, device="cpu", out=out)
        assert files(out) == {name: b'{"accuracy": 0.93}'}


def test_a_second_run_keeps_what_others_have_put_among_its_files(suite, tmp_path):
    out = tmp_path / "out"
    convcheck.run(suite, device="cpu", out=out)
    own = set(files(out))
    foreign = ["runs/model.pt", "runs/Dec25/events.1", "runs/Dec25/rank0.log", "runs/mlp/same/notes.txt"]
    foreign += ["runs/comparison.md", "junit.xml.stale"]
    for name in foreign:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("precious")
    (out / "runs" / "empty").mkdir()
    assert convcheck.run(suite, device="cpu", out=out).passed
    after = files(out)
    assert [after.pop(name) for name in foreign] == [b"precious"] * len(foreign)
    assert (set(after), (out / "runs" / "empty").is_dir()) == (own, True)


def test_the_runs_of_a_changed_case_are_removed_so_that_no_later_command_judges_them(lab, tmp_path):
    jobs = replace(lab.jobs(reference={"command": "x"}), folder=tmp_path / "runs" / "suite")
    changed = jobs.beside("fix1").beside("accepted")
    with claim_runs_folder(tmp_path):
        for folder in (changed.folder_of(jobs.suite.reference), changed.folder / "+reruns" / "twin"):
            folder.mkdir(parents=True)
            RunPlan(1).save(folder)
    with claim_runs_folder(tmp_path) as runs:
        assert not list(runs.rglob("watch.json"))


def test_a_foreign_log_where_a_case_would_write_is_not_added_to(suite, tmp_path):
    log = tmp_path / "out" / "runs" / "mlp" / "same" / "rank0.log"
    convcheck.run(suite, k="absent", device="cpu", out=tmp_path / "out")
    log.parent.mkdir(parents=True)
    log.write_text("precious")
    (case,) = convcheck.run(suite, device="cpu", out=tmp_path / "out").cases
    assert (case.outcome, "did not write" in case.reason, log.read_text()) == ("error", True, "precious")


@pytest.mark.parametrize("bad", [{"k": "same and"}, {"device": "tpu"}, {"jobs": 0}])
@only_experiments()
def test_bad_arguments_lose_nothing_and_leave_no_report_that_passes(suite, tmp_path, bad):
    out = tmp_path / "out"
    convcheck.run(suite, device="cpu", out=out)
    before = files(out)
    with pytest.raises(convcheck.ConvcheckError):
        convcheck.run(suite, out=out, **{"device": "cpu", **bad})
    assert files(out) == {f"{name}.stale" if name in REPORTS else name: content for name, content in before.items()}


def test_a_refresh_replaces_only_what_was_a_baseline(project, tmp_path):
    whole = (tmp_path / "baselines" / "mlp.json").read_bytes()
    path = tmp_path / "other.json"
    for damaged in (whole, b"", whole[:9], whole[:500], b"<<<<<<< HEAD\n" + whole, whole.decode().encode("utf-16")):
        path.write_bytes(damaged)
        assert store.may_replace(path)
    for foreign in (b"{}", b'{"format": 1, "labels": ["cat"]}', b"import torch\n"):
        path.write_bytes(foreign)
        (done,) = convcheck.refresh(project({"same": "x"}, baseline="other.json"), device="cpu", out=tmp_path / "out")
        assert (done.exit_code, "not a convcheck baseline" in done.reason, path.read_bytes()) == (1, True, foreign)
    assert not (tmp_path / "out").exists()
