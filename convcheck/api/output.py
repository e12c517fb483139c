"""The output folder. convcheck removes nothing there that it did not make."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from convcheck.errors import UsageError
from convcheck.files import locked

DEFAULT = "convcheck-out"
MARKER = ".convcheck"


@contextmanager
def claimed(folder: Path, wait: bool = False) -> Iterator[Path]:
    """An empty folder that no other convcheck uses meanwhile."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait))
            entries = [entry for entry in folder.iterdir() if entry.name != MARKER]
            if entries and not (folder / MARKER).exists():
                raise UsageError(f"{folder} holds files that convcheck did not write. Choose another --out.")
            (folder / MARKER).touch()
            for entry in entries:
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
        except BlockingIOError:
            raise UsageError(
                f"Another convcheck is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}. Choose another --out.") from None
        yield folder.absolute()
