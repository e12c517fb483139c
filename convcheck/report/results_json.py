"""Writes and reads results.json. Files from earlier releases are migrated here, as they are read."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from convcheck.core.errors import UsageError, describe_damage
from convcheck.core.results import FORMAT, CaseResult, NoteKind, Results
from convcheck.report import files

_OLD_NOTE_KINDS: dict[str, NoteKind] = {
    "Bit-identical": "identical",
    "XLA compiled": "xla",
    "seeds fail": "seeds",
    "precision kernels": "kernels",
}
"""Release 0.1.0 stored notes without their kinds, so these phrases identify the kinds that the reports use."""


def render(results: Results) -> str:
    return json.dumps({"format": FORMAT, "exit_code": results.exit_code, **asdict(results)}, indent=1) + "\n"


def read_results(out: Path) -> Results:
    path = out / files.RESULTS
    try:
        results = TypeAdapter(Results).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Name the --out folder of a run.") from None
    except ValidationError as invalid:
        raise UsageError(f"{path} is damaged: {describe_damage(invalid)}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: it is not JSON ({error}).") from None
    if results.format > FORMAT:
        raise UsageError(f"{path} has format {results.format}. Upgrade convcheck to read it.")
    # The reports read from these paths and write plots into them, so they must not lead out of the folder.
    for stored in _list_paths(results):
        if "\0" in stored or not (out / stored).resolve().is_relative_to(out.resolve()):
            raise UsageError(f"{path} is damaged: it points to {stored}, which is outside {out}.")
    return replace(results, suites=[replace(x, cases=list(map(_migrate, x.cases))) for x in results.suites])


def _list_paths(results: Results) -> list[str]:
    paths = [suite.baseline_copy for suite in results.suites]
    for case in results.cases:
        paths += [case.folder, case.replay_folder, *case.probe_folders, *case.twin_folders, *case.noise_folders]
    return list(filter(None, paths))


def _migrate(case: CaseResult) -> CaseResult:
    if case.note_kinds:
        return case
    return replace(case, note_kinds=list(map(_infer_note_kind, case.notes)))


def _infer_note_kind(note: str) -> NoteKind:
    return next((kind for words, kind in _OLD_NOTE_KINDS.items() if words in note), "other")
