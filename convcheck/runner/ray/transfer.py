"""Packs the working folder for the nodes, and brings a run's traces and logs back."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from convcheck.runner.job import CannotStart
from convcheck.sandbox.links import GENERATED_FOLDER_MARKERS

LARGEST_FOLDER = 100 * 2**20
_MIN_ENTRY_BYTES = 4096  # the minimum size charged for an entry, so that the number of entries is limited too
_SKIPPED_NAMES = (".git", ".hg", "__pycache__", "node_modules")


@dataclass(frozen=True)
class Entry:
    name: str
    mode: int
    content: bytes = b""
    """A file's bytes, or a link's target."""


def pack(folder: Path) -> list[Entry]:
    if not folder.is_dir():
        raise CannotStart(f"the working folder {folder} does not exist.")
    folder = folder.resolve()
    found, total = [], 0
    shares: Counter[str] = Counter()
    for path, status in _walk(folder):
        found.append((path, status.st_mode))
        size = max(status.st_size, _MIN_ENTRY_BYTES)
        shares[path.relative_to(folder).parts[0]] += size
        if (total := total + size) > LARGEST_FOLDER:
            raise CannotStart(
                f"the working folder {folder} holds more than the {LARGEST_FOLDER / 2**20:g} MiB that are sent to a "
                f"Ray node; `{shares.most_common(1)[0][0]}` is the largest part found. Keep data outside it, "
                "at an absolute path that every node has."
            )
    entries = []
    for path, mode in found:
        try:
            entries.append(Entry(str(path.relative_to(folder)), mode, _content(path, mode, folder)))
        except (FileNotFoundError, PermissionError):
            continue  # just removed, or unreadable: the program could not have read it here either
    return entries


def unpack(entries: list[Entry], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for entry in entries:
        path = _inside(folder, entry.name)
        if stat.S_ISDIR(entry.mode):
            path.mkdir(exist_ok=True)
        elif stat.S_ISLNK(entry.mode):
            path.symlink_to(os.fsdecode(entry.content))
        else:
            path.write_bytes(entry.content)
            path.chmod(entry.mode & 0o777 | 0o600)


def collect(folder: Path) -> dict[str, bytes]:
    """Read a run's regular files. Symbolic links are skipped."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if stat.S_ISREG(path.lstat().st_mode)}


def deliver(files: dict[str, bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        _inside(folder, name).write_bytes(content)


def _inside(folder: Path, name: str) -> Path:
    path = folder / name
    if ".." in PurePosixPath(name).parts or folder.resolve() not in path.resolve().parents:
        raise CannotStart(f"the file {name!r} was refused, because it would land outside {folder}.")
    return path


def _walk(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in sorted(folder.iterdir()):
        if path.name in _SKIPPED_NAMES:
            continue
        try:
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield path, status
            elif stat.S_ISDIR(status.st_mode) and not any((path / x).exists() for x in GENERATED_FOLDER_MARKERS):
                yield path, status
                yield from _walk(path)
        except (FileNotFoundError, PermissionError):
            continue


def _content(path: Path, mode: int, folder: Path) -> bytes:
    if not stat.S_ISLNK(mode):
        return path.read_bytes() if stat.S_ISREG(mode) else b""
    # A link that leads out of the folder is not followed, since it usually points at a data set.
    written, real = os.readlink(path), Path(os.path.realpath(path))
    if real.is_relative_to(folder):
        return os.fsencode(os.path.relpath(real, path.parent))
    return os.fsencode(written if os.path.isabs(written) else real)
