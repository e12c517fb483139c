"""Rewrites the generated parts of the reference. Run `python docs/generate.py` after changing a flag or a suite key.

A generated part lies between `<!-- generated: NAME -->` and `<!-- end -->`. Its text comes from the commands' help,
and from the docstrings of the keys in convcheck/suite/schema.py.
"""

import inspect
import json
import re
from collections import Counter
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


def regenerate(text: str) -> str:
    parts = {"commands": describe_commands(), **describe_keys()}
    return _PART.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n\n{found[3]}", text)


def list_commands(group: Any = None, prefix: str = "convcheck") -> Iterator[tuple[str, Any]]:
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def describe_commands() -> str:
    """Write a section for each command. An option that several commands have is described once, at the end."""
    commands = dict(list_commands())
    uses = Counter(_option_row(x) for command in commands.values() for x in _parameters(command, "option"))
    paragraphs = []
    for name, command in commands.items():
        arguments, options = _parameters(command, "argument"), _parameters(command, "option")
        usage = " ".join([name, *(["[OPTIONS]"] if options else []), *(x.metavar for x in arguments)])
        paragraphs += [f"## {name}", f"`{usage}`", inspect.cleandoc(command.help)]
        rows = [(f"`{x.metavar}`", _help(x)) for x in arguments]
        rows += [row for row in map(_option_row, options) if uses[row] == 1]
        if rows:
            paragraphs.append(_table(("Argument", "Meaning"), rows))
        if shared := [f"`{x.opts[0]}`" for x in options if uses[_option_row(x)] > 1]:
            paragraphs.append(f"[Shared options](#shared-options): {', '.join(shared)}.")
    shared_rows = sorted((row for row in uses if uses[row] > 1), key=lambda row: row[0].lstrip("`-"))
    return "\n\n".join([*paragraphs, "## Shared options", _table(("Option", "Meaning"), shared_rows)])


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
        "case": _key_table(schema.Case, leave_out=[*process, *trainer]),
        "trainer": _key_table(schema.Options, leave_out=_IN_EVERY_CASE),
        "recipe": _key_table(schema.Recipe),
        "plant": _key_table(schema.Plant),
    }


def _key_table(section: type[BaseModel], leave_out: Iterable[str] = ()) -> str:
    properties = section.model_json_schema()["properties"]
    rows = [
        (f"`{key}`", _default(field), f"{field.description}{_choices(key, properties[key])}")
        for key, field in section.model_fields.items()
        if key not in leave_out
    ]
    return _table(("Key", "Default", "Meaning"), rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if not isinstance(field.default, str | int | float | tuple):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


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
