"""Rewrites the generated parts of the reference. Run `python docs/generate.py` after changing a flag or a suite key.

A generated part lies between `<!-- generated: NAME -->` and `<!-- end -->`. Its text comes from the commands' help,
and from the docstrings of the keys in convcheck/suite/schema.py.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from convcheck.cli.app import app
from convcheck.suite import schema

PAGES = [Path(__file__).parent / "reference" / name for name in ("commands.md", "suites.md")]
_PART = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_IN_EVERY_CASE = ("precision", "plant")
"""The trainer's options that a case with a command has too."""
_DESCRIBED_EARLIER = ("gpus", "max_loss_gap", "keep_fp32", "accept")
"""The keys of a case that the top level or the reference has too. The page names them in a sentence."""


def regenerate(text: str) -> str:
    parts = {"commands": describe_commands(), "options": describe_options(), **describe_keys()}
    return _PART.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n\n{found[3]}", text)


def list_commands(group: Any = None, prefix: str = "convcheck") -> Iterator[tuple[str, Any]]:
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def describe_commands() -> str:
    """Write a table of the commands, with the first sentence of each one's help and the names of its options."""
    rows = []
    for name, command in list_commands():
        usage = " ".join([name, *(x.metavar for x in _parameters(command, "argument"))]).removeprefix("convcheck ")
        flags = ", ".join(f"`{x.opts[0]}`" for x in _parameters(command, "option"))
        rows.append((f"`{usage}`", inspect.cleandoc(command.help).partition("\n\n")[0], flags))
    return _table(("Command", "What it does", "Options"), rows)


def describe_options() -> str:
    """Write a table of all options. A row that applies to only one command names that command."""
    meanings: dict[str, dict[tuple[str, str], list[str]]] = {}
    for name, command in list_commands():
        for option in _parameters(command, "option"):
            commands = meanings.setdefault(option.opts[0], {}).setdefault(_option_row(option), [])
            commands.append(f"`{name.removeprefix('convcheck ')}`")
    rows = []
    for flag in sorted(meanings, key=lambda flag: flag.lstrip("-")):
        for (usage, text), commands in sorted(meanings[flag].items(), key=lambda item: -len(item[1])):
            rows.append((f"{usage} in {commands[0]}" if len(commands) == 1 else usage, text))
    return _table(("Option", "Meaning"), rows)


def _parameters(command: Any, kind: str) -> list[Any]:
    return [x for x in command.params if x.param_type_name == kind]


def _option_row(option: Any) -> tuple[str, str]:
    value = f" {option.metavar}" if option.metavar else ""
    return f"`{', '.join(option.opts)}{value}`", _help(option)


def _help(parameter: Any) -> str:
    return f"{parameter.help} The default is `{parameter.default}`." if parameter.default else parameter.help


def describe_keys() -> dict[str, str]:
    """Write a table for each section of a suite. A key that several sections inherit is described once."""
    process = list(schema.Process.model_fields)
    trainer = [key for key in schema.Options.model_fields if key not in _IN_EVERY_CASE]
    return {
        "suite": _key_table(schema.SuiteFile, leave_out=[*process, "matrix"]),
        "process": _key_table(schema.Process),
        "reference": _key_table(schema.Reference, leave_out=process),
        "case": _key_table(schema.Case, leave_out=[*process, *trainer, *_DESCRIBED_EARLIER]),
        "trainer": _key_table(schema.Options, leave_out=_IN_EVERY_CASE),
        "recipe": _key_table(schema.Recipe),
        "plant": _key_table(schema.Plant),
    }


def _key_table(section: type[BaseModel], leave_out: Iterable[str] = ()) -> str:
    properties = section.model_json_schema()["properties"]
    rows = [
        (_key_with_default(key, field), f"{field.description}{_choices(key, properties[key])}")
        for key, field in section.model_fields.items()
        if key not in leave_out
    ]
    return _table(("Key", "Meaning"), rows)


def _key_with_default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return f"`{key}` (required)"
    if not isinstance(field.default, str | int | float | tuple):
        return f"`{key}`"
    return f"`{key}: {field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _choices(key: str, property_schema: dict[str, Any]) -> str:
    kind = property_schema.get("anyOf", [property_schema])[0]
    words = kind.get("items", kind).get("examples")
    # The causes have a page of their own, and a loss scale can be any number.
    if not words or key in ("expect", "loss_scale"):
        return ""
    return f" Values: {', '.join(f'`{word}`' for word in words)}."


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerate(page.read_text(encoding="utf-8")), encoding="utf-8")
