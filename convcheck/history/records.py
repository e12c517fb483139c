"""Stores a history: a folder with one small JSON file for each run. No file is rewritten, so jobs need no lock."""

from __future__ import annotations

import json
import re
import uuid
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import AwareDatetime, FiniteFloat, TypeAdapter, ValidationError

from convcheck.core.errors import ConvcheckWarning, UsageError, describe_damage
from convcheck.core.files import write_atomically
from convcheck.core.results import Outcome

FORMAT = 1
_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}\.json")


@dataclass(frozen=True)
class Entry:
    """The result of one case in one run."""

    suite: str
    case: str
    outcome: Outcome
    cause: str | None = None
    band_used: FiniteFloat | None = None
    step_seconds: FiniteFloat | None = None
    memory: int | None = None
    """Peak memory, in bytes."""
    commit: str = "unknown"
    definition: str = ""
    """A digest of how the suite defines the case and its reference."""
    baseline: str = ""
    """When the baseline was recorded. Empty if it was recorded in this same run."""
    hardware: str = ""
    """Everything apart from the code that step time and memory depend on."""
    environment: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    """One line on the first failure, or on why the case was an error or was skipped."""


@dataclass(frozen=True)
class Record:
    """One run. The field names of this class and of `Entry` are the keys of the stored file."""

    started: AwareDatetime
    cases: list[Entry]
    format: int = FORMAT
    suites: dict[str, list[str]] = field(default_factory=dict)
    """For each suite that ran, the names of all its cases, including those that -k or --max-ranks left out."""


_FILE = TypeAdapter(Record)


def add(folder: Path, record: Record) -> None:
    name = f"{record.started:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}.json"
    write_atomically(folder / name, json.dumps(_FILE.dump_python(record, mode="json"), indent=1) + "\n")


def read_all(folder: Path) -> list[Record]:
    """Return the records, oldest first. A record that cannot be read is skipped with a warning."""
    try:
        paths = sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}. Name the folder of `run --history`.") from None
    found = []
    for path in paths:
        try:
            found.append(_read(path))
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(f"Skipped {path}: {_describe_error(error)}.", ConvcheckWarning, stacklevel=1)
    return sorted(found, key=lambda record: record.started)


def has_later_than(folder: Path, record: Record) -> bool:
    """Test whether a file's name has a later time than `record`. If that is the newest one read, a file is damaged."""
    return any(_NAME.fullmatch(x.name) and x.name[:15] > f"{record.started:%Y%m%dT%H%M%S}" for x in folder.iterdir())


def _read(path: Path) -> Record:
    content = json.loads(path.read_bytes())
    if isinstance(content, dict) and isinstance(version := content.get("format"), int) and version > FORMAT:
        raise ValueError(f"it has format {version}, which needs a newer convcheck")
    record = _FILE.validate_python(content)
    return replace(record, cases=list(map(_migrate, record.cases)))


def _migrate(entry: Entry) -> Entry:
    """Update an entry from an earlier release, which did not record why a case was an error or was skipped."""
    if entry.outcome != "passed" and not entry.cause and not entry.reason:
        return replace(entry, reason="The reason was not recorded.")
    return entry


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"it cannot be read ({error.strerror})"
    if isinstance(error, ValidationError):
        return f"it is damaged ({describe_damage(error)})"
    return str(error) if type(error) is ValueError else "it is damaged (not JSON)"
