"""Reads and writes the Markdown results file, which has a section for each part."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from convcheck.baseline.build import commit_of
from convcheck.core import nvidia_smi
from convcheck.core.errors import UsageError
from convcheck.core.files import write_atomically
from convcheck.runner.hardware import Hardware

_TITLE = "# python -m benchmarks.gpu\n"


def describe(hardware: Hardware) -> str:
    driver = next((card.driver for card in nvidia_smi.ask().cards), "unknown")
    return (
        f"{len(hardware.gpus)} x {hardware.gpus[0].name}, driver {driver}, {hardware.cores} cores, "
        f"torch {version('torch')}, commit {commit_of(Path(__file__).parent)}, {datetime.now(UTC):%Y-%m-%d}."
    )


def sections(path: Path) -> dict[str, str]:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else _TITLE
    if not text.startswith(_TITLE) or path.is_dir():
        raise UsageError(f"{path} is not a results file, so it was not overwritten. Name another with --results.")
    _, *pieces = re.split(r"^## (\w+)\n", text, flags=re.MULTILINE)
    return {name: body.strip() for name, body in zip(pieces[::2], pieces[1::2], strict=True)}


def record(path: Path, part: str, section: str, order: list[str]) -> None:
    found = sections(path) | {part: section}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, _TITLE + "".join(f"\n## {name}\n\n{found[name]}\n" for name in order if name in found))
