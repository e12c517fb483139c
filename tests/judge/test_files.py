"""Runs do not disturb each other through files."""

import pytest

from convcheck.execute.changes import Changes
from convcheck.execute.job import Ending, Job
from convcheck.judge.files import unguarded
from convcheck.judge.run_errors import problem
from convcheck.judge.runs import Run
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


def test_a_write_elsewhere_is_a_warning(lab, tmp_path):
    result = lab.mlp(f"""at=1 "do=torch.save(1, '{tmp_path}/last.pt')" """)
    assert (result.outcome, result.findings[0].where) == ("passed", str(tmp_path / "last.pt"))


def test_resuming_from_a_shared_checkpoint_is_an_error(lab, tmp_path):
    path = f"'{tmp_path}/last.pt'"
    resume = f"""at=1 "do=os.path.exists({path}) and torch.load({path}); torch.save(1, {path})" """
    assert lab.mlp(resume).outcome == "passed"
    second = lab.mlp(resume + "fp16")
    assert second.outcome == "error"
    assert "It resumed from" in second.reason


def test_an_overwrite_and_a_deletion_by_absolute_path_are_named(lab, tmp_path):
    for name in ("best.pt", "old.pt"):
        (tmp_path / name).write_text("mine")
    tidy = f"os.path.exists('{tmp_path}/old.pt') and os.remove('{tmp_path}/old.pt')"
    result = lab.mlp(f"""at=1 "do=torch.save(1, '{tmp_path}/best.pt'); {tidy}" """)
    assert (result.outcome, causes(result)) == ("passed", [("files", "warning")] * 2)
    assert result.findings[0].message.startswith(f"It deleted {tmp_path}/old.pt")
    assert result.findings[1].message.startswith(f"It overwrote {tmp_path}/best.pt")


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


def test_a_refusal_is_an_error_though_the_program_swallows_it(lab, tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    result = lab.mlp(f"""at=1 "do=__import__('shutil').rmtree('../' * 60 + '{tmp_path}', True)" """)
    assert result.outcome == "error"
    assert f"It was not allowed to change {tmp_path}" in result.reason
    assert (tmp_path / "best.pt").exists()


def test_a_crash_on_a_full_disk_names_the_disk(tmp_path):
    reason = problem(ended(tmp_path, "crashed", full_disk="The scratch disk is full (/small)."))
    assert reason == "The program exited with code 2 after 0 of 1 steps. The scratch disk is full (/small)."


@pytest.mark.parametrize("overlaid", [False, True])
@pytest.mark.parametrize("intercepted", [False, True])
def test_what_the_machine_lacks_is_said(tmp_path, overlaid, intercepted):
    sentence = unguarded(ended(tmp_path, overlaid=overlaid, intercepted=intercepted)) or ""
    assert ("No overlay" in sentence, "cannot be intercepted" in sentence) == (not overlaid, not intercepted)


def test_a_refresh_warns_once_of_what_the_reference_overwrites(cli, project, tmp_path):
    real = tmp_path / "best.pt"
    real.write_text("old")
    project({"same": "x"}, reference={"command": f"""python mlp.py at=1 "do=torch.save(1, '{real}')" """})
    done = cli("baseline", "refresh", "mlp.yaml", "--yes")
    assert (done.returncode, done.stdout.count(f"It overwrote {real}")) == (0, 1), done.stdout


def test_a_crash_names_the_real_file_and_keeps_its_warning(lab, tmp_path):
    result = lab.mlp(f"""at=1 "do=torch.save(1, '{tmp_path}/last.pt'); 1/0" """)
    assert (result.outcome, causes(result)) == ("error", [("files", "warning")])
    named = next(part for part in result.reason.split('"') if part.endswith("mlp.py"))
    assert lab.programs / named == lab.programs / "mlp.py"  # whether Python names it in full or as it was typed
