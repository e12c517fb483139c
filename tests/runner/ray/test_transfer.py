import os

import pytest

from convcheck.runner.job import CannotStart
from convcheck.runner.ray import transfer


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_scripts_travel_and_environments_and_results_do_not(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    make(here, "run.sh", "lib/model.py", ".git/HEAD", "env/pyvenv.cfg", "out/.convcheck", "lib/__pycache__/x.pyc")
    (here / "run.sh").chmod(0o755)
    (here / "empty").mkdir()
    os.mkfifo(here / "pipe")
    transfer.unpack(transfer.pack(here), there)
    assert {str(path.relative_to(there)) for path in there.rglob("*")} == {"run.sh", "lib", "lib/model.py", "empty"}
    assert (there / "lib/model.py").read_text() == "lib/model.py"
    assert os.access(there / "run.sh", os.X_OK)


def test_links_stay_links(tmp_path):
    here, there = tmp_path / "here", tmp_path / "node" / "there"
    make(tmp_path, "here/model.py", "data/images")
    (here / "alias.py").symlink_to(here / "model.py")
    (here / "data").symlink_to("../data")
    (here / "loop").symlink_to(".")
    transfer.unpack(transfer.pack(here), there)
    links = {name: os.readlink(there / name) for name in ("alias.py", "data", "loop")}
    assert links == {"alias.py": "model.py", "data": str(tmp_path / "data"), "loop": "."}


def test_a_folder_over_the_limit_names_its_largest_part(tmp_path):
    make(tmp_path, "a.py", "data/images")
    os.truncate(tmp_path / "data/images", transfer.LARGEST_FOLDER)
    with pytest.raises(CannotStart, match=r"100 MiB.*`data` is the largest"):
        transfer.pack(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(CannotStart, match="absent does not exist"):
        transfer.pack(tmp_path / "absent")


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "up/outside", "link"])
def test_nothing_lands_outside_the_folder(tmp_path, name):
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "up").symlink_to(tmp_path)
    (folder / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(CannotStart, match="would land outside"):
        transfer.deliver({name.format(root=tmp_path): b"x"}, folder)
    assert not (tmp_path / "outside").exists()


def test_logs_and_traces_are_brought_back_and_links_are_not(tmp_path):
    make(tmp_path, "rank0.log", "trace-rank0.jsonl")
    (tmp_path / "link").symlink_to("rank0.log")
    assert transfer.collect(tmp_path) == {
        "rank0.log": b"rank0.log",
        "trace-rank0.jsonl": b"trace-rank0.jsonl",
    }
