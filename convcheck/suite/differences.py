"""Lists the ways in which a case differs from its reference, and undoes any of them. `convcheck explain` uses this."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from convcheck.suite.schema import Case

# The built-in trainer's options, each with the values that undo it. Options that slow a run down come first, so that
# later trials are fast if those options do not cause the failure.
_OPTIONS: dict[str, dict[str, Any]] = {
    "compile": {"compile": None},
    "shard": {"shard": None},
    "ranks": {"ranks": 1},
    "resume_at": {"resume_at": None},
    "order": {"order": None, "apex_rules": False},
    "channels_last": {"channels_last": False},
    "optimizer_kernel": {"optimizer_kernel": None},
    "half_kernels": {"half_kernels": "accumulate-fp32"},
    "loss_scale": {"loss_scale": None, "initial_scale": 2.0**16, "growth_interval": 2000},
    "level": {"level": None},
    "precision": {"precision": "fp32", "level": None},
}


@dataclass(frozen=True)
class Difference:
    kind: Literal["command", "option", "recipe", "force_amp", "env", "cwd"]
    key: str | int
    """A suite key, a variable's name, or the position of a piece of the command."""
    label: str


def find_differences(case: Case, reference: Case) -> list[Difference]:
    found = []
    if case.command and reference.command:
        for at, (in_case, in_reference) in enumerate(_align_commands(case.command, reference.command)):
            if in_case != in_reference:
                label = shlex.join(in_case) if in_case else f"leaving out {shlex.join(in_reference)}"
                found.append(Difference("command", at, label))
    if case.recipe and reference.recipe:
        for key, defaults in _OPTIONS.items():
            changed = [name for name, default in defaults.items() if getattr(case, name) != default]
            if changed and (key != "precision" or key in changed):
                found.append(Difference("option", key, _label(changed[0], getattr(case, changed[0]))))
        for key, value in case.recipe:
            if value != getattr(reference.recipe, key):
                found.append(Difference("recipe", key, _label(key, value)))
    if case.force_amp:
        found.append(Difference("force_amp", "force_amp", f"force_amp in {case.precision}"))
    for name in case.env | reference.env:
        if case.env.get(name) != reference.env.get(name):
            found.append(Difference("env", name, f"env: {name}"))
    if case.cwd != reference.cwd:
        found.append(Difference("cwd", "cwd", f"cwd: {case.cwd or '.'}"))
    return found


def undo_differences(case: Case, reference: Case, undone: list[Difference]) -> Case:
    def keys(kind: str) -> list[Any]:
        return [difference.key for difference in undone if difference.kind == kind]

    env = {name: value for name, value in case.env.items() if name not in keys("env")}
    env |= {name: reference.env[name] for name in keys("env") if name in reference.env}
    changes: dict[str, Any] = {"env": env}
    if keys("force_amp"):
        changes |= {"force_amp": False, "precision": "fp32"}
    if keys("cwd"):
        changes["cwd"] = reference.cwd
    if case.command and reference.command:
        changes["command"] = []
        for at, (in_case, in_reference) in enumerate(_align_commands(case.command, reference.command)):
            changes["command"] += in_reference if at in keys("command") else in_case
    if case.recipe and reference.recipe:
        restored = {key: getattr(reference.recipe, key) for key in keys("recipe")}
        changes |= {"recipe": case.recipe.model_copy(update=restored), **_undo_options(case, keys("option"))}
    return case.model_copy(update=changes)


def _undo_options(case: Case, options: list[str]) -> dict[str, Any]:
    """Return the updates to the case that undo these options, including those to keys that depend on them."""
    changes = {key: default for option in options for key, default in _OPTIONS[option].items()}
    if case.order and "order" not in options:
        dropped = {"compile": "compile" in options, "half": "precision" in options}
        replaced = {"shard": "ddp"} if "shard" in options else {}  # the ranks must still average their gradients
        changes["order"] = [replaced.get(step, step) for step in case.order if not dropped.get(step)]
    if "resume_at" in options:
        changes["plant"] = case.plant.model_copy(update={"forget": None})
    return changes


def _label(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{key}: {', '.join(map(str, value))}"
    return f"{key}: {value:.10g}" if isinstance(value, float) else f"{key}: {value}"


def _split_into_pieces(command: list[str]) -> list[list[str]]:
    """Split a command into the launcher with its options, then the script, then each flag with its values."""
    script = next((at for at, word in enumerate(command) if word.endswith((".py", ".sh"))), None)
    if script is None:
        script = max((at for at, word in enumerate(command) if word == "-m"), default=0)
    pieces = [command[:script], command[script : script + 1]]
    for word in command[script + 1 :]:
        current = pieces[-1]
        # A flag can take several values, but the -m of `python -m MODULE` takes exactly one.
        takes_value = current[0].startswith("-") and (len(pieces) > 2 or len(current) < 2)
        if takes_value and not re.match(r"--?[A-Za-z]|[\w.+]+=", word):
            current.append(word)
        else:
            pieces.append([word])
    return pieces


def _align_commands(case: list[str], reference: list[str]) -> list[tuple[list[str], list[str]]]:
    """Pair each piece of the case's command with the corresponding piece of the reference's. Either may be empty."""
    launcher, script, *flags = _split_into_pieces(case)
    reference_launcher, reference_script, *unmatched = _split_into_pieces(reference)
    pairs = [(launcher, reference_launcher), (script, reference_script)]
    for flag in flags:
        same_name = [x for x in unmatched if x[0].partition("=")[0] == flag[0].partition("=")[0]]
        match = flag if flag in same_name else next(iter(same_name), [])
        if match:
            unmatched.remove(match)
        pairs.append((flag, match))
    return pairs + [([], flag) for flag in unmatched]
