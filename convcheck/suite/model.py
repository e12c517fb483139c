"""A suite after it has been read, validated and expanded into cases."""

from __future__ import annotations

import hashlib
import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from convcheck.core.secrets import Secrets, masked, masked_arguments, masked_command
from convcheck.suite.schema import Case, SuiteFile

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Suite:
    path: Path
    argument: str
    """How a command line names this suite."""
    name: str
    file: SuiteFile
    reference: Case
    cases: list[Case]
    """Each case has the suite's recipe, environment, working folder and timeout merged in."""
    has_reference: bool = True
    """False under `reference: none`. `reference` is then never run, and the suite has no baseline."""

    @property
    def steps(self) -> int:
        return self.file.steps

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    @property
    def baseline_file(self) -> str:
        """The baseline's path, relative to the suite file."""
        return self.file.baseline or f"baselines/{file_name(self.name)}.json"

    @property
    def baseline_path(self) -> Path:
        return Path(os.path.normpath(self.path.parent / os.path.expanduser(self.baseline_file)))

    @property
    def forces_fp32(self) -> bool:
        return self.file.reference is not None and self.file.reference.force_fp32

    @property
    def refresh_command(self) -> str:
        return shlex.join(["convcheck", "baseline", "refresh", self.argument])

    @cached_property
    def secrets(self) -> Secrets:
        cases = [self.reference, *self.cases]
        commands = [x.command or [x.recipe.model_dump_json() if x.recipe else ""] for x in cases]
        return Secrets([os.environ, *(case.env for case in cases)], commands)

    def case(self, name: str) -> Case:
        return next(case for case in self.cases if case.name == name)

    def working_folder(self, case: Case) -> str:
        return os.path.normpath(self.folder / os.path.expanduser(case.cwd or "."))

    def definition(self) -> dict[str, Any]:
        """Return the settings that make the baseline stale if they change, with secrets masked."""
        reference = self.reference
        definition: dict[str, Any] = {
            "steps": self.steps,
            "env": dict(sorted(reference.env.items())),
        }
        cwd = os.path.normpath(reference.cwd or ".")
        if recipe := reference.recipe:
            # The working folder decides which images or factory the recipe's paths lead to.
            if cwd != "." and (recipe.folder or ":" in f"{recipe.model}{recipe.data}"):
                definition["cwd"] = cwd
            folder = recipe.folder and os.path.normpath(recipe.folder)
            return without_secrets(definition | {"recipe": recipe.model_dump(mode="json") | {"folder": folder}})
        if self.forces_fp32:
            definition["force_fp32"] = True
        return without_secrets(definition | {"command": reference.command, "cwd": cwd})


def without_secrets(definition: dict[str, Any]) -> dict[str, Any]:
    """Mask a definition's secrets."""
    hidden = dict(definition)
    if isinstance(env := definition.get("env"), dict):
        hidden["env"] = {name: masked(name, str(value)) for name, value in env.items()}
    if isinstance(command := definition.get("command"), list):
        hidden["command"] = masked_command(list(map(str, command)))
    if "recipe" in definition:
        hidden["recipe"] = masked_arguments(definition["recipe"])
    return hidden


def file_name(name: str) -> str:
    """Make a name safe as one part of a path. Distinct names stay distinct, even if case is ignored."""
    safe = "".join(letter if letter.isalnum() or letter in "-_." else "_" for letter in name)[:50].strip(".-")
    if safe and safe == name == name.lower():
        return name
    return f"{safe or 'case'}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"
