"""What one guarded run compiles, the next one finds."""

import os
from pathlib import Path

import pytest

from convcheck.sandbox.policy import cache_home

PRINT_COMPILED = """
import sys
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and compiled.append(args[1].rpartition("/")[2]))
import library, own_module
print(library.VERSION, *compiled)
"""


def test_a_library_without_bytecode_is_compiled_once_for_each_version(lab, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (tmp_path / "own_module.py").write_text("TOKEN = 'kept out of the cache'")
    (tmp_path / "train.py").write_text(PRINT_COMPILED)
    env = {"PYTHONPATH": str(packages), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def run(version):
        (packages / "library.py").write_text(f"VERSION = {version}")
        run = lab.watch(f"python {tmp_path}/train.py {next(numbers)}", preload=False, env=env)
        return (run.folder / "rank0.log").read_text().split()

    numbers = iter(range(9))  # equal commands would share one run
    assert run(1) == ["1", "library.py", "own_module.py"]
    assert run(1) == ["1", "own_module.py"]
    assert run(2) == ["2", "library.py", "own_module.py"]
    for file in (tmp_path / "cache").glob("convcheck/bytecode/*/*"):
        file.write_bytes(file.read_bytes()[:20])
    assert run(2) == ["2", "library.py", "own_module.py"]
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.slow
def test_inductors_precompiled_header_outlives_the_run(lab):
    from torch._inductor import codecache

    names = [
        name for name, value in vars(codecache).items() if isinstance(value, str) and "precompiled_headers" in value
    ]
    (lab.programs / "headers.py").write_text(
        f"from torch._inductor import codecache\nfor name in {names}:\n    print(getattr(codecache, name))"
    )
    folders = (lab.watch("python headers.py").folder / "rank0.log").read_text().split()
    assert folders
    assert all(Path(folder).is_relative_to(f"{cache_home(os.environ)}/convcheck") for folder in folders)
