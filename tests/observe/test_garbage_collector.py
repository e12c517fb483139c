"""The shortcuts with the garbage collector lose nothing that a program could notice."""

import gc
import importlib
import weakref

import pytest

from convcheck.observe.garbage_collector import _without_collections
from convcheck.sandbox.importing import during_import

# The function and the module's globals form a reference cycle, so only a collection closes the file.
LEAVES_A_FILE_OPEN = "def cycle(): pass\nfile = open('notes.txt', 'w')\nfile.write('complete')\n"


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_pauses_for_an_import_and_is_left_as_it_was(tmp_path, monkeypatch, is_enabled):
    name = f"large_{is_enabled}"
    (tmp_path / f"{name}.py").write_text("import gc\nWAS_ENABLED = gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    during_import(name, _without_collections)
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert not importlib.import_module(name).WAS_ENABLED
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_cycle_from_before_an_import_can_still_be_collected():
    def cycle():
        pass

    cycle.itself, reference = cycle, weakref.ref(cycle)
    with _without_collections():
        del cycle
    gc.collect()
    assert reference() is None


def test_a_file_that_is_left_open_is_complete_for_the_next_command_of_a_script(lab):
    (lab.programs / "notes.py").write_text(LEAVES_A_FILE_OPEN)
    run = lab.watch(["sh", "-c", "python notes.py && cat notes.txt"], preload=False)
    assert (run.folder / "rank0.log").read_text() == "complete"


def test_a_writable_file_that_is_left_open_is_complete(lab, tmp_path):
    (lab.programs / "real_notes.py").write_text(f"import os\nos.chdir('{tmp_path}')\n{LEAVES_A_FILE_OPEN}")
    lab.watch("python real_notes.py", preload=False, writable=str(tmp_path))
    assert (tmp_path / "notes.txt").read_text() == "complete"
