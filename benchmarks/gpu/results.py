"""Keeps the results in a few small files, which are complete whenever the benchmark is killed."""

from __future__ import annotations

import hashlib
import zipfile
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from benchmarks.gpu.parts import PARTS, ROOT, Verdict
from convcheck.core import nvidia_smi
from convcheck.core.errors import UsageError
from convcheck.core.files import write_atomically
from convcheck.runner.hardware import Hardware

_SOURCES = ("convcheck", "benchmarks", "suites", "baselines", "examples", "tests")


@dataclass(frozen=True)
class Section:
    verdict: Verdict
    seconds: float
    lines: list[str]
    setup: str
    """What was measured, and on what. A section of any other setup is stale."""
    date: str


_SECTIONS = TypeAdapter(dict[str, Section])


def describe_setup(hardware: Hardware) -> str:
    """Name the source by a hash, because the tree may have uncommitted changes or no git history."""
    files = sorted(x for name in _SOURCES for x in (ROOT / name).rglob("*") if x.suffix in (".py", ".yaml", ".json"))
    source = hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()[:8]
    driver = next((card.driver for card in nvidia_smi.ask().cards), "unknown")
    gpus = f"{len(hardware.gpus)} x {hardware.gpus[0].name}"
    return f"{gpus}, driver {driver}, {hardware.cores} cores, torch {version('torch')}, source {source}"


class Record:
    def __init__(self, folder: Path, setup: str) -> None:
        self.page, self.log = folder / "gpu-results.md", folder / "gpu-log.txt"
        self._file, self._archive, self._setup = folder / "gpu-results.json", folder / "gpu-reports.zip", setup
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._sections = _SECTIONS.validate_json(self._file.read_bytes()) if self._file.exists() else {}
            self._save()
        except OSError as error:
            raise UsageError(f"{folder} cannot be used: {error.strerror}. Choose another --out.") from None
        except ValidationError:
            raise UsageError(f"{self._file} is damaged. Delete it, or choose another --out.") from None

    def remaining(self) -> list[str]:
        """Return the parts with no current result. Stale ones come last, so that a fix does not start all over."""
        unfinished = [x for x in PARTS if x not in self._sections or self._sections[x].verdict == "cut off"]
        return unfinished + [x for x in PARTS if x not in unfinished and self._is_stale(x)]

    def has_failure(self) -> bool:
        return any(x.verdict == "failed" and not self._is_stale(name) for name, x in self._sections.items())

    def add(self, name: str, verdict: Verdict, seconds: float, lines: list[str]) -> None:
        self._sections[name] = Section(verdict, seconds, lines, self._setup, f"{datetime.now(UTC):%Y-%m-%d}")
        self._save()

    def archive(self, name: str, folder: Path) -> None:
        """Keep a part's reports and the logs of its runs. Traces are left out for their size."""
        files = [x for pattern in ("report.html", "results.json", "*.log") for x in folder.rglob(pattern)]
        with zipfile.ZipFile(self._archive, "a", zipfile.ZIP_DEFLATED) as archive:
            attempt = len({x.partition("/")[0] for x in archive.namelist()}) + 1
            for file in files:
                archive.write(file, f"{attempt:02}-{name}/{file.relative_to(folder)}")

    def describe(self, name: str) -> str:
        if (section := self._sections.get(name)) is None:
            return "Not run yet."
        if self._is_stale(name):
            return f"Not run yet with this source and machine. It last ran on {section.setup}."
        duration = f" after {section.seconds:.0f} s" if section.seconds else ""
        headline = f"**{section.verdict}**{duration} on {section.date}."
        return "\n".join([headline, "", *section.lines]).strip()

    def _is_stale(self, name: str) -> bool:
        return self._sections[name].setup != self._setup

    def _save(self) -> None:
        write_atomically(self._file, _SECTIONS.dump_json(self._sections, indent=1).decode())
        sections = "".join(f"\n## {name}\n\n{self.describe(name)}\n" for name in PARTS)
        write_atomically(self.page, f"# python -m benchmarks.gpu\n\n{self._setup}\n{sections}")
