"""The file guard as a user meets it: in the verdicts of real training runs."""

from chosen_experiments import only_experiments

from convcheck.sandbox.policy import Level


def causes(result):
    return [(finding.cause, finding.severity) for finding in result.findings]


@only_experiments()
def test_what_a_run_writes_in_its_folder_no_other_run_finds(lab):
    save_or_crash = """at=1 "do=assert not os.path.exists('last.pt'); torch.save({}, 'last.pt')" """
    for again in ("", "fp16"):
        result = lab.mlp(save_or_crash + again)
        assert (result.outcome, causes(result)) == ("passed", [])
        assert any("last.pt" in note and "discarded" in note for note in result.notes)
    assert not (lab.programs / "last.pt").exists()


@only_experiments()
def test_the_scratch_folder_starts_empty_and_raises_no_warning(lab):
    result = lab.mlp("""at=1 "do=assert not os.listdir('{scratch}'); torch.save(1, '{scratch}/last.pt')" """)
    assert (result.outcome, result.findings) == ("passed", [])


@only_experiments()
def test_an_overwrite_and_a_deletion_by_absolute_path_are_discarded(lab, tmp_path):
    for name in ("best.pt", "old.pt"):
        (tmp_path / name).write_text("mine" * 2**18)
    result = lab.mlp(f"""at=1 "do=torch.save(1, '{tmp_path}/best.pt'); os.remove('{tmp_path}/old.pt')" """)
    assert (result.outcome, causes(result)) == ("passed", [])
    assert any(f"{tmp_path}/old.pt" in note for note in result.notes_of("files"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine" * 2**18] * 2


@only_experiments()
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
        "    __import__('py_compile').compile('tidy.py')\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    run = lab.train({"model": "tidy:model", "image_size": 8})
    assert run.ending.changes.discarded == ["kept.txt"]
    assert (lab.programs / "kept.txt").exists()


def test_where_only_python_is_guarded_that_is_said_before_the_launch(cli, project, tmp_path, monkeypatch):
    monkeypatch.setattr("convcheck.runner.local.detect_guard_level", lambda: Level(overlays=False, interception=False))
    real = tmp_path / "best.pt"
    real.write_text("mine")
    safe = f"import safetensors.torch as s; s.save_file(dict(x=torch.ones(1)), '{real}')"
    project(
        {"saves": f"""python mlp.py at=1 "do=torch.save(1, '{real}')" """, "safe": f'python mlp.py at=1 "do={safe}"'}
    )
    done = cli("run", "mlp.yaml")
    assert (done.returncode, real.read_text()) == (3, "mine")
    assert done.stdout.index("Python's own calls") < done.stdout.index("mlp::saves")
    for case in cli.results().values():
        assert f"use of {real}" in case["reason"] and "`writable:`" in case["reason"]
