"""Runs do not disturb each other through files."""

from containers import forbidding

from convcheck.runner.job import Ending, Job, Run
from convcheck.runner.run_errors import file_warnings, find_run_error
from convcheck.sandbox.changes import Changes
from convcheck.trace.watch import Watch


def ended(folder, status="finished", **changes):
    return Run(Job([["x"]], ".", Watch(steps=1)), folder, Ending(status, code=2, changes=Changes(**changes)), [])


def causes(result):
    return [(finding.cause, finding.severity) for finding in result.findings]


def test_what_a_run_writes_in_its_folder_no_other_run_finds(lab):
    save_or_crash = """at=1 "do=assert not os.path.exists('last.pt'); torch.save({}, 'last.pt')" """
    for again in ("", "fp16"):
        result = lab.mlp(save_or_crash + again)
        assert (result.outcome, causes(result)) == ("passed", [])
        assert any("last.pt" in note and "discarded" in note for note in result.notes)
    assert not (lab.programs / "last.pt").exists()


def test_a_large_file_of_the_users_is_not_overwritten(lab):
    (lab.programs / "large.bin").write_bytes(b"x" * 2**20)
    assert lab.mlp("""at=1 "do=open('large.bin', 'w').write('y')" """).outcome == "passed"
    assert (lab.programs / "large.bin").stat().st_size == 2**20


def test_the_scratch_folder_starts_empty_and_raises_no_warning(lab):
    result = lab.mlp("""at=1 "do=assert not os.listdir('{scratch}'); torch.save(1, '{scratch}/last.pt')" """)
    assert (result.outcome, result.findings) == ("passed", [])


def test_an_overwrite_and_a_deletion_by_absolute_path_are_discarded(lab, tmp_path):
    for name in ("best.pt", "old.pt"):
        (tmp_path / name).write_text("mine")
    result = lab.mlp(f"""at=1 "do=torch.save(1, '{tmp_path}/best.pt'); os.remove('{tmp_path}/old.pt')" """)
    assert (result.outcome, causes(result)) == ("passed", [])
    assert any(f"{tmp_path}/old.pt" in note for note in result.notes_of("files"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]


def test_resuming_from_a_writable_checkpoint_is_an_error(lab, tmp_path):
    path = f"'{tmp_path}/last.pt'"
    resume = f"""at=1 "do=os.path.exists({path}) and torch.load({path}); torch.save(1, {path})" """
    assert lab.mlp(resume, writable=str(tmp_path)).outcome == "passed"
    second = lab.mlp(resume + "fp16", writable=str(tmp_path))
    assert second.outcome == "error"
    assert f"resumed from {tmp_path}/last.pt" in second.reason


def test_the_factory_of_a_recipe_is_guarded_too(lab):
    (lab.programs / "kept.txt").write_text("mine")
    (lab.programs / "tidy.py").write_text(
        "import os, torch\n"
        "def model(*_, **__):\n"
        "    os.remove('kept.txt')\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    run = lab.train({"model": "tidy:model", "image_size": 8})
    assert run.ending.changes.discarded == ["kept.txt"]
    assert (lab.programs / "kept.txt").exists()


def test_a_refusal_is_the_reason_for_a_crash_and_otherwise_a_warning(tmp_path):
    refused = {"/data/out": "it is so"}
    reason = find_run_error(ended(tmp_path, "crashed", refused=refused))
    (warning,) = file_warnings(ended(tmp_path, refused=refused))
    for text in (reason, warning.message):
        assert "/data/out" in text and "--writable" in text


def test_a_crash_on_a_full_disk_names_the_disk(tmp_path):
    reason = find_run_error(ended(tmp_path, "crashed", full_disk="The scratch disk is full (/small)."))
    assert reason == "The program exited with code 2 after 0 of 1 steps. The scratch disk is full (/small)."


def test_where_only_python_is_guarded_that_is_said_before_the_launch(cli, project, tmp_path):
    real = tmp_path / "best.pt"
    real.write_text("mine")
    safe = f"import safetensors.torch as s; s.save_file(dict(x=torch.ones(1)), '{real}')"
    project(
        {"saves": f"""python mlp.py at=1 "do=torch.save(1, '{real}')" """, "safe": f'python mlp.py at=1 "do={safe}"'}
    )
    done = cli("run", "mlp.yaml", preexec_fn=forbidding("unshare", "seccomp"))
    assert (done.returncode, real.read_text()) == (3, "mine")
    assert done.stdout.index("Python's own calls") < done.stdout.index("mlp::saves")
    for case in cli.results().values():
        assert f"use of {real}" in case["reason"] and "--writable" in case["reason"]


def test_a_preloaded_module_writes_nothing_as_it_loads(lab, repository, tmp_path):
    (tmp_path / "eager_library.py").write_text(f"open('{tmp_path}/settings.json', 'w').close()")
    env = {"PYTHONPATH": f"{repository}:{tmp_path}", "PYTHONDONTWRITEBYTECODE": ""}
    run = lab.watch("python mlp.py at=1 'do=import eager_library'", preload=["eager_library"], env=env)
    assert (find_run_error(run), run.ending.changes.discarded) == (None, [f"{tmp_path}/settings.json"])
    assert [path.name for path in tmp_path.iterdir()] == ["eager_library.py"]


def test_a_crash_names_the_real_file(lab):
    result = lab.mlp('at=1 "do=1/0"')
    named = next(part for part in result.reason.split('"') if part.endswith("mlp.py"))
    assert lab.programs / named == lab.programs / "mlp.py"  # whether Python names it in full or as it was typed
