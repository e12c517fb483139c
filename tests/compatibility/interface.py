"""Prints every name that a program may rely on, one per line. At a release, its output is saved as interface.txt."""

import dataclasses
import inspect

import typer.main

import convcheck
from convcheck.cli.app import app
from convcheck.core.causes import CAUSES
from convcheck.core.errors import Exit
from convcheck.suite.schema import SuiteFile


def flags(command, path):
    yield f"command {path}"
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"flag {path} {flag}" for flag in [*parameter.opts, *parameter.secondary_opts])
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def api():
    for name in convcheck.__all__:
        yield f"name {name}"
        value = getattr(convcheck, name)
        if inspect.isfunction(value):
            yield from (f"argument {name} {x}" for x in inspect.signature(value).parameters)
        elif dataclasses.is_dataclass(value):
            yield from (f"field {name} {x.name}" for x in dataclasses.fields(value))
            yield from (f"member {name} {x}" for x in vars(value) if not x.startswith("_"))


def suite_keys():
    schema = SuiteFile.model_json_schema()
    for part, definition in {"suite": schema, **schema["$defs"]}.items():
        yield from (f"key {part} {key}" for key in definition.get("properties", ()))


if __name__ == "__main__":
    codes = [f"exit {code.name} {code.value}" for code in Exit]
    causes = [f"cause {cause}" for cause in CAUSES]
    print(*sorted([*flags(typer.main.get_command(app), "convcheck"), *api(), *suite_keys(), *codes, *causes]), sep="\n")
