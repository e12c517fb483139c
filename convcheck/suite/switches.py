"""The ways in which a case differs from its reference, each of which can be switched off."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from typing import Any

from convcheck.suite.schema import Case

# The costly ones come first, so that later trials are cheap if they turn out to be innocent.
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
class Switch:
    kind: str
    key: str | int
    label: str


def switches(case: Case, reference: Case) -> list[Switch]:
    found = []
    if case.command and reference.command:
        for at, (ours, theirs) in enumerate(_stretches(case.command, reference.command)):
            if ours != theirs:
                found.append(Switch("words", at, shlex.join(ours) if ours else f"leaving out {shlex.join(theirs)}"))
    if case.recipe and reference.recipe:
        for key, defaults in _OPTIONS.items():
            changed = [name for name, default in defaults.items() if getattr(case, name) != default]
            if changed and (key != "precision" or key in changed):
                found.append(Switch("option", key, f"{changed[0]}: {_shown(getattr(case, changed[0]))}"))
        ours_, theirs_ = dict(case.recipe), dict(reference.recipe)
        found += [Switch("recipe", key, f"{key}: {_shown(x)}") for key, x in ours_.items() if x != theirs_[key]]
    if case.force_amp:
        found.append(Switch("force_amp", "force_amp", f"force_amp in {case.precision}"))
    names = [name for name in case.env | reference.env if case.env.get(name) != reference.env.get(name)]
    found += [Switch("env", name, f"env: {name}") for name in names]
    if case.cwd != reference.cwd:
        found.append(Switch("cwd", "cwd", f"cwd: {case.cwd or '.'}"))
    return found


def without(case: Case, reference: Case, off: list[Switch]) -> Case:
    def keys(kind: str) -> list[Any]:
        return [switch.key for switch in off if switch.kind == kind]

    env = {name: value for name, value in case.env.items() if name not in keys("env")}
    changes: dict[str, Any] = {
        "env": env | {name: reference.env[name] for name in keys("env") if name in reference.env}
    }
    if keys("force_amp"):
        changes |= {"force_amp": False, "precision": "fp32"}
    if keys("cwd"):
        changes["cwd"] = reference.cwd
    if case.command and reference.command:
        stretches = enumerate(_stretches(case.command, reference.command))
        changes["command"] = [word for at, pair in stretches for word in pair[at in keys("words")]]
    if case.recipe and reference.recipe:
        changes["recipe"] = case.recipe.model_copy(
            update={key: getattr(reference.recipe, key) for key in keys("recipe")}
        )
        for key in keys("option"):
            changes |= _OPTIONS[key]
        gone = {"compile": "compile" in keys("option"), "half": "precision" in keys("option")}
        if order := changes.get("order", case.order):
            changes["order"] = [step for step in order if not gone.get(step)]
        if order and "shard" in keys("option"):  # DDP averages in its place
            changes["order"] = ["ddp" if step == "shard" else step for step in changes["order"]]
        if "resume_at" in keys("option"):
            changes["plant"] = case.plant.model_copy(update={"forget": None})
    return case.model_copy(update=changes)


def _shown(value: Any) -> str:
    return (
        ", ".join(map(str, value))
        if isinstance(value, list)
        else f"{value:.10g}"
        if isinstance(value, float)
        else str(value)
    )


def _phrases(command: list[str]) -> list[tuple[str, ...]]:
    """The launcher with its own options; the script; then each flag with its values."""
    script = next((at for at, word in enumerate(command) if word.endswith((".py", ".sh"))), None)
    if script is None:
        script = max((at for at, word in enumerate(command) if word == "-m"), default=0)
    phrases = [list(command[:script]), []]
    for word in command[script:]:
        wants_values = (
            bool(phrases[-1]) and phrases[-1][0].startswith("-") and (len(phrases) > 2 or len(phrases[-1]) < 2)
        )
        if phrases[-1] and (not wants_values or re.match(r"--?[A-Za-z]|[\w.+]+=", word)):
            phrases.append([])
        phrases[-1].append(word)
    return [tuple(phrase) for phrase in phrases]


def _stretches(ours: list[str], theirs: list[str]) -> list[tuple[list[str], list[str]]]:
    """The case's command in pieces, each beside what the reference has in its place."""
    (launcher, script, *flags), (own_launcher, own_script, *own_flags) = _phrases(ours), _phrases(theirs)
    pairs = [(list(launcher), list(own_launcher)), (list(script), list(own_script))]
    for flag in flags:
        alike = [x for x in own_flags if x[0].partition("=")[0] == flag[0].partition("=")[0]]
        match = flag if flag in alike else alike[0] if alike else ()
        if match:
            own_flags.remove(match)
        pairs.append((list(flag), list(match)))
    return pairs + [([], list(flag)) for flag in own_flags]
