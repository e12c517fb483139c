import pytest

import convcheck
from convcheck.core.frames import is_library_file

PACKAGE = convcheck.__path__[0]


@pytest.mark.parametrize(
    "path",
    [
        "/venv/lib/python3.12/site-packages/timm/layers/drop.py",
        "/usr/local/share/dist-packages/bitsandbytes/functional.py",
        "/usr/lib/python3.11/contextlib.py",
        "<frozen runpy>",
        f"{PACKAGE}/observe/observer.py",
    ],
)
def test_files_that_the_user_did_not_write(path):
    assert is_library_file(path)


@pytest.mark.parametrize("path", ["train.py", "/home/me/my-packages/train.py", f"{PACKAGE}/train/loop.py"])
def test_files_of_a_training_program(path):
    assert not is_library_file(path)
