"""Turns a suite file into mappings, lists and text, remembering the line of each.

Every scalar stays text until its key says what it is. So `1e-4`, `no` and `010` mean what they were typed to mean.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from convcheck.errors import SuiteError

MOST_BYTES = 256 * 1024
MOST_DEPTH = 32
MOST_VALUES = 100_000

Place = tuple[str | int, ...]


@dataclass
class Document:
    path: Path
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    problems: list[tuple[int, str]] = field(default_factory=list)

    def complain(self, place: Place, message: str) -> None:
        while place and place not in self.lines:
            place = place[:-1]
        self.problems.append((self.lines.get(place, 1), message))

    def raise_problems(self) -> None:
        if self.problems:
            raise SuiteError("\n".join(f"{self.path}:{line}: {text}" for line, text in sorted(set(self.problems))))


def read(path: Path) -> Document:
    document = Document(path)
    text = _text(path)
    try:
        _check_depth(text, path)
        root = YAML(typ="safe", pure=True).compose(text)
    except YAMLError as error:
        raise SuiteError(_syntax_error(path, text, error)) from None
    if not isinstance(root, MappingNode):
        raise SuiteError(f"{path}:1: a suite is a mapping with keys such as `steps:` and `cases:`, and this is not.")
    document.value = _Converter(document).convert(root, ())
    return document


def _text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise SuiteError(f"{path}: a suite file may have at most {MOST_BYTES // 1024} KiB. Use a `matrix:`.")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise SuiteError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SuiteError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    # JSON may be indented with tabs, which YAML forbids. Inside its strings a tab is always escaped.
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        kind = type(event).__name__
        depth += kind in ("MappingStartEvent", "SequenceStartEvent")
        depth -= kind in ("MappingEndEvent", "SequenceEndEvent")
        if depth > MOST_DEPTH:
            raise SuiteError(f"{path}:{event.start_mark.line + 1}: nested more than {MOST_DEPTH} levels deep.")


def _syntax_error(path: Path, text: str, error: YAMLError) -> str:
    lines = text.splitlines()
    tabbed = [at for at, line in enumerate(lines, 1) if line.strip() and "\t" in line[: -len(line.lstrip())]]
    if tabbed:
        return "\n".join(f"{path}:{at}: indented with a tab. YAML needs spaces." for at in tabbed[:20])
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    line = mark.line + 1 if mark else text[: getattr(error, "position", 0)].count("\n") + 1
    return f"{path}:{line}: not valid YAML: {problem}. Check the indentation, and quote text with `: ` or `{{` in it."


class _Converter:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._values = 0

    def convert(self, node: Node, place: Place, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self._document.lines.setdefault(place, line)
        self._values += 1
        if self._values > MOST_VALUES or depth > MOST_DEPTH:
            limit = f"{MOST_VALUES:,} values or {MOST_DEPTH} levels"
            raise SuiteError(f"{self._document.path}:{line}: aliases expand to more than {limit}.")
        if isinstance(node, SequenceNode):
            return [self.convert(item, (*place, at), depth + 1) for at, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, place, depth + 1)
        if str(node.tag).endswith(":null"):
            return None
        # JSON spells characters beyond U+FFFF as two escapes, which YAML leaves unjoined.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _mapping(self, node: MappingNode, place: Place, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        merged: list[Node] = []
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key_node, ScalarNode):
                self._document.problems.append((line, "a key must be text. Quote a value that starts with `{`."))
            elif key == "<<":
                merged += value_node.value if isinstance(value_node, SequenceNode) else [value_node]
            elif key in result:
                self._document.problems.append((line, f"`{key}` is already set on line {first_lines[key]}. Keep one."))
            else:
                first_lines[key] = line
                self._document.lines.setdefault((*place, key), line)
                result[key] = self.convert(value_node, (*place, key), depth)
        for source in merged:
            if isinstance(source, MappingNode):
                result = self.convert(source, place, depth) | result
            else:
                self._document.problems.append((source.start_mark.line + 1, "`<<` needs a mapping to merge."))
        return result
