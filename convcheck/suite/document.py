"""Turns a suite file into mappings, lists and text, remembering the line of each.

Every scalar stays text until its key says what it is. So `1e-4`, `no` and `010` mean what they were typed to mean.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from convcheck.core.errors import SuiteError
from convcheck.suite.syntax import MOST_DEPTH, Malformed, parse
from convcheck.suite.values import Unquoted, shown

MOST_BYTES = 256 * 1024
MOST_VALUES = 100_000
MOST_PROBLEMS = 100

Place = tuple[str | int, ...]


@dataclass
class Document:
    path: Path
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    problems: set[tuple[int, str]] = field(default_factory=set)

    def line_of(self, place: Place) -> int:
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)

    def complain(self, place: Place, message: str) -> None:
        self.complain_at(self.line_of(place), message)

    def complain_at(self, line: int, message: str) -> None:
        self.problems.add((line, message))
        if len(self.problems) > MOST_PROBLEMS:
            self.raise_problems()

    def raise_problems(self) -> None:
        lines = [f"{self.path}:{line}: {_visible(text)}" for line, text in sorted(self.problems)]
        if len(lines) > MOST_PROBLEMS:
            lines[MOST_PROBLEMS:] = [f"{self.path}: reading stopped after {MOST_PROBLEMS} errors."]
        if lines:
            raise SuiteError("\n".join(lines))


def _visible(text: str) -> str:
    """One line, in which a character that takes no room, and may be the whole fault, shows."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def read(path: Path) -> Document:
    document = Document(path)
    try:
        root = parse(_text(path))
        if isinstance(root, MappingNode):
            document.value = _Converter(document).convert(root, ())
        else:
            found = "this file is empty" if root is None else "this is not"
            document.complain_at(1, f"a suite is a mapping with keys such as `steps:` and `cases:`, and {found}.")
    except Malformed as error:
        for line in error.lines:
            document.complain_at(line, error.message)
    if document.value is None:
        document.raise_problems()
    return document


def _text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise SuiteError(f"{path}: a suite file may have at most {MOST_BYTES // 1024} KiB. Use a `matrix:`.")
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise SuiteError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SuiteError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


class _Converter:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._values = 0

    def convert(self, node: Node, place: Place, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self._document.lines.setdefault(place, line)
        # Long text counts as several values, since each alias of it is worked through again.
        self._values += 1 + (len(node.value) // 100 if isinstance(node, ScalarNode) else 0)
        if self._values > MOST_VALUES or depth > MOST_DEPTH:
            limit = f"{MOST_VALUES:,} values or {MOST_DEPTH} levels"
            raise Malformed(line, f"aliases expand to more than {limit}. Does one contain itself?")
        if isinstance(node, SequenceNode):
            return [self.convert(item, (*place, at), depth + 1) for at, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, place, depth + 1)
        if not isinstance(node, ScalarNode) or str(node.tag).endswith(":null"):
            return None
        text = _joined(node.value)
        return text if node.style else Unquoted(text)

    def _mapping(self, node: MappingNode, place: Place, depth: int) -> dict[str, Any]:
        # ruamel.yaml's own merging refuses a second `<<`, ignores a quoted one, and expands aliases without limit.
        result: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        merged: list[Node] = []
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            key = _joined(key_node.value) if isinstance(key_node, ScalarNode) else None
            if key is None:
                self._document.complain_at(line, "a key must be text. Quote a value that starts with `{`.")
            elif key == "<<":
                merged += value_node.value if isinstance(value_node, SequenceNode) else [value_node]
            elif key in result:
                self._document.complain_at(line, f"{shown(key)} is already set on line {first_lines[key]}. Keep one.")
            else:
                first_lines[key] = line
                self._document.lines.setdefault((*place, key), line)
                result[key] = self.convert(value_node, (*place, key), depth)
        for source in merged:
            if isinstance(source, MappingNode):
                result = self.convert(source, place, depth) | result
            else:
                self._document.complain_at(source.start_mark.line + 1, "`<<` needs a mapping to merge.")
        return result


def _joined(text: str) -> str:
    """JSON spells characters beyond U+FFFF as two escapes, which YAML leaves unjoined."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
