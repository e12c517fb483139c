"""Reads and writes baseline files: versioned JSON with one series on each line, so that a diff is readable."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from convcheck.baseline.model import Baseline, NoBaseline, Noise, ReferenceGap, Sampled, Spread
from convcheck.core.errors import BaselineError, describe_damage
from convcheck.core.findings import NotChecked
from convcheck.core.secret_patterns import MARKER
from convcheck.core.secrets import same_value
from convcheck.suite.model import Suite, without_secrets
from convcheck.suite.schema import Precision, Recipe
from convcheck.trace.events import Flaws, Model, ProbeEvent, Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import Series, Signal

FORMAT = 2
"""Older formats are migrated on load, by `_migrate`."""
MOST_BYTES = 512 * 2**20
_HASHED_SECRET = re.compile(r"sha256:[0-9a-f]{8}(?![0-9a-f])")
"""Older baselines hold this in place of a secret."""
_Numbers = list[float | None]


class _Reference(BaseModel):
    world: int
    drew_random: bool
    models: list[Model]
    records: list[Step]
    probes: list[Annotated[ProbeEvent, Field(discriminator="kind")]]


class _File(BaseModel):
    suite: str
    provenance: dict[str, str]
    definition: dict[str, Any]
    twins: int
    noise: Noise | None = None
    precision: Precision = "fp32"
    faults: list[str] = []
    loss_gaps: list[ReferenceGap] = []
    reference: _Reference
    signals: dict[str, _Numbers]
    offsets: dict[str, dict[str, _Numbers]]
    deviations: dict[str, dict[str, _Numbers]]
    early: dict[str, Sampled] = {}


def fingerprint(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def dumps(baseline: Baseline) -> str:
    def table(part: str) -> dict[str, dict[str, _Numbers]]:
        return {
            number_format: {str(name): _round_series(getattr(spread, part), 2) for name, spread in spreads.items()}
            for number_format, spreads in baseline.spreads.items()
        }

    file = _File(
        suite=baseline.suite,
        provenance=baseline.provenance,
        definition=baseline.definition,
        twins=baseline.twins,
        noise=baseline.noise,
        precision=baseline.precision,
        faults=baseline.faults,
        loss_gaps=baseline.loss_gaps,
        reference=_Reference.model_validate(baseline.reference, from_attributes=True),
        signals={str(name): _round_series(series, 6) for name, series in baseline.signals.items()},
        offsets=table("offset"),
        deviations=table("deviation"),
        early={str(name): sampled for name, sampled in baseline.early.items()},
    )
    content: dict[str, Any] = {"format": FORMAT, "fingerprint": fingerprint(baseline.definition)}
    content |= file.model_dump(exclude_defaults=True)
    # `kind` was left out as a default value, but the reader needs it.
    probes = zip(file.reference.probes, content["reference"]["probes"], strict=True)
    content["reference"]["probes"] = [{"kind": probe.kind, **fields} for probe, fields in probes]
    return _format_json(content | {"checksum": fingerprint(content)}) + "\n"


def _round_series(series: Series, digits: int) -> _Numbers:
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in series]


def _format_json(value: Any, indent: str = "", key: str = "") -> str:
    inner = indent + " "
    if isinstance(value, dict) and value and key != "records" and not {"shape", "spreads"} & value.keys():
        lines = [f"{inner}{json.dumps(name)}: {_format_json(item, inner, name)}" for name, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _format_json(item, inner, key) for item in value) + f"\n{indent}]"
    return json.dumps(value, separators=(",", ":"))


def loads(text: str | bytes) -> Baseline:
    """Parse a baseline, or raise a ValueError whose text continues the sentence "The baseline FILE ..."."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        content = text.encode() if isinstance(text, str) else text
        conflict = " It contains a merge conflict." if b"<<<<<<<" in content else ""
        raise ValueError(f"is damaged: it is not JSON ({error}).{conflict}") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("is damaged: it has no format version, so it may not be a baseline at all.")
    if content["format"] > FORMAT:
        raise ValueError(
            f"has format {content['format']}, but this release reads up to {FORMAT}. Upgrade convcheck, or refresh it."
        )
    if content.pop("checksum", None) != fingerprint(content):
        raise ValueError("is damaged: its content does not match its checksum, so it was edited by hand or merged.")
    try:
        return _migrate(_to_baseline(_File.model_validate(content)))
    except ValidationError as invalid:
        raise ValueError(f"is damaged: {describe_damage(invalid)}.") from None


def _to_baseline(file: _File) -> Baseline:
    reference = Trace(**dict(file.reference))

    def series(table: dict[str, _Numbers], name: str) -> Series:
        if len(table.get(name, [])) != len(reference.steps) or not reference.models:
            raise ValueError(f"is damaged: `{name}` does not have one value for each step.")
        return np.array(table[name], dtype=np.float64)

    if not file.signals or (file.twins and not file.offsets):
        raise ValueError("is damaged: it has no signals, or no twins.")
    spreads = {
        kind: {
            Signal(name): Spread(series(file.offsets[kind], name), series(file.deviations.get(kind, {}), name))
            for name in file.signals
        }
        for kind in file.offsets
    }
    signals = {Signal(name): series(file.signals, name) for name in file.signals}
    for name, sampled in file.early.items():
        if {len(sampled.values), *map(len, sampled.spreads.values())} != {len(sampled.steps)}:
            raise ValueError(f"is damaged: `{name}` does not have one value for each of its steps.")
    early = {Signal(name): sampled for name, sampled in file.early.items()}
    baseline = Baseline(file.suite, file.definition, file.provenance, reference, signals, spreads, file.twins, early)
    return replace(baseline, noise=file.noise, precision=file.precision, faults=file.faults, loss_gaps=file.loss_gaps)


def _migrate(baseline: Baseline) -> Baseline:
    """Mark what an older release did not record, so that no check needs to know about file formats.

    The format number is not used, since a run's output folder holds a copy of an old baseline in the current format.
    """
    baseline = replace(baseline, definition=_migrate_definition(baseline.definition))
    if not baseline.early:
        reason = "the baseline has no gradient directions or cumulative weight changes; refresh it to check them"
        baseline = replace(baseline, not_checked=(NotChecked("directions", reason),))
    if not baseline.reference.probed(Flaws):
        lints = {"uncleared-gradients", "double-softmax", "repeated-epochs"}
        if baseline.reference.world > 1:
            lints.add("duplicate-noise")
        baseline = replace(baseline, unknown_lints=frozenset(lints))
    return baseline


def _migrate_definition(stored: dict[str, Any]) -> dict[str, Any]:
    """Mask the secrets that were stored in clear or as hashes, and give newer recipe keys their defaults."""
    definition: dict[str, Any] = json.loads(_HASHED_SECRET.sub(MARKER, json.dumps(without_secrets(stored))))
    if "recipe" in definition:
        definition["recipe"] = Recipe().resolved().model_dump(mode="json") | definition["recipe"]
    return definition


def read(path: Path) -> Baseline:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"is larger than {MOST_BYTES // 2**20} MiB.")
        return loads(path.read_bytes())
    except FileNotFoundError:
        raise BaselineError(f"The baseline {path} is missing.") from None
    except OSError as error:
        raise BaselineError(f"The baseline {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise BaselineError(f"The baseline {path} {error}") from None


def may_replace(path: Path) -> bool:
    """Whether the path is free or holds a baseline, even one that is truncated, edited or in a merge conflict."""
    if not os.path.exists(path):
        return True
    if not path.is_file() or not os.access(path, os.R_OK) or path.stat().st_size > MOST_BYTES:
        return False
    content = path.read_bytes().replace(b"\0", b"")  # an editor may have saved it as UTF-16
    openings = (f'{{\n "format": {number},\n "fingerprint": "'.encode() for number in range(1, FORMAT + 1))
    is_marked = re.search(rb'"fingerprint": ?"[0-9a-f]{16}"', content) and re.search(rb'"format": ?\d', content)
    return bool(is_marked) or any(content[: len(x)] == x[: len(content)] for x in openings)


def load_if_any(suite: Suite) -> Baseline | NoBaseline:
    """Like `load_for`, but accept a suite that has no reference."""
    return load_for(suite) if suite.has_reference else NoBaseline("the suite has no reference")


def load_for(suite: Suite) -> Baseline:
    """Load a suite's baseline. Raise BaselineError if it is missing, damaged or stale."""
    if not suite.has_reference:
        raise BaselineError(f"This command needs a baseline, and {suite.path} has `reference: none`.")
    try:
        baseline = read(suite.baseline_path)
        if changed := differences(baseline.definition, suite.definition()):
            lines = "".join(f"\n  {change}" for change in changed)
            raise BaselineError(f"The baseline {suite.baseline_path} is stale, because the suite has changed:{lines}")
    except BaselineError as error:
        raise BaselineError(f"{error}\nRecord it with: {suite.refresh_command}") from None
    return baseline


def differences(stored: dict[str, Any], definition: dict[str, Any]) -> list[str]:
    """Describe each setting in which a suite's definition differs from the stored one."""
    old, new = _flatten(stored), _flatten(definition)
    return [
        f"{key} changed from {_format_value(old.get(key))} to {_format_value(new.get(key))}"
        for key in sorted(old.keys() | new.keys())
        if not same_value(old.get(key), new.get(key))
    ]


def _flatten(definition: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in definition.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _format_value(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return f"`{shlex.join(value)}`"
    return "unset" if value is None else str(value)
