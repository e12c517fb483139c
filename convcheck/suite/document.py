"""Parses a suite file into mappings, lists and strings, and records the line of each.

Every scalar stays a string until its key decides its type, so YAML cannot misread `1e-4`, `no` or `010`. Sizes are
limited, since aliases can make a small file expand without bound.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from convcheck.core.errors import SuiteError
from convcheck.suite.values import Unquoted, quoted

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_WRITTEN = 10_000
"""The limit on keys and values as written in the file."""
MAX_VALUES = 100_000
"""The limit on values after aliases are expanded."""
MAX_ERRORS = 100

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value, such as ("cases", 0, "precision")."""

# A line's indentation, its dashes and its key. Text pasted from a web page has no-break spaces there.
_LINE_START = re.compile(r"^([ \xa0]*+)((?:-[ \t\xa0]++)*+(?:[\w<.$-]++:[ \t\xa0]++)?)", re.MULTILINE)
_LINE_END = re.compile(r"(?<![ \t])[ \t]++(?=#|$)", re.MULTILINE)

# Common typing mistakes, by the pattern of the line.
_TYPOS = (
    (r"\s*```", "this is a Markdown fence. Delete the line."),
    (r"<{7} |={7}$|>{7} ", "this is a merge conflict's marker. Resolve the conflict."),
    (r"\s*-[A-Za-z]\w*:", "a list item needs a space after its `-`."),
    (r"[\s-]*\w+:[^\s/:]", "a key needs a space after its `:`."),
    (r"[\s-]*\w+\s*[=\uff1a]", "a key must be followed by `: `, as in `steps: 40`."),
    (r"[\s-]*\w+:\s+\{(python|scratch)\}", "text that starts with `{` must be quoted."),
    (r"[\s-]*\w+:\s+[^\s'\"{\[][^#]*: ", "text with `: ` in it must be quoted, and each key needs a line of its own."),
)
# Clearer messages for ruamel.yaml's errors, by a phrase in them.
_PARSER_ERRORS = {
    "another document": "a file holds one suite. Move what follows this `---` to a file of its own.",
    "undefined alias": "this alias has no `&anchor` above it. Define one, or quote text that starts with `*`.",
    "unacceptable character": "there is a control character on this line. Delete it.",
    "unknown escape": "in double quotes a backslash starts an escape. Use single quotes.",
    r"character '\t'": "YAML allows no tab here. Use a space.",
}


@dataclass
class Document:
    """The content of a file, and the errors found in it so far."""

    path: Path
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    errors: set[tuple[int, str]] = field(default_factory=set)

    def line_of(self, place: Place) -> int:
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)

    def add_error(self, place: Place, message: str) -> None:
        self.add_error_at(self.line_of(place), message)

    def add_error_at(self, line: int, message: str) -> None:
        self.errors.add((line, message))
        if len(self.errors) > MAX_ERRORS:
            self.raise_errors()

    def raise_errors(self) -> None:
        lines = [f"{self.path}:{line}: {_escape_invisible(text)}" for line, text in sorted(self.errors)]
        if len(lines) > MAX_ERRORS:
            lines[MAX_ERRORS:] = [f"{self.path}: reading stopped after {MAX_ERRORS} errors."]
        if lines:
            raise SuiteError("\n".join(lines))


def _escape_invisible(text: str) -> str:
    """Escape line breaks and invisible characters, since such a character may itself be the mistake."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def read_document(path: Path) -> Document:
    document = Document(path)
    try:
        root = _parse(_read_text(path))
        if isinstance(root, MappingNode):
            document.value = _Converter(document).convert(root, ())
        else:
            found = "this file is empty" if root is None else "this file has no keys"
            document.add_error_at(1, f"a suite is a mapping with keys such as `steps:` and `cases:`, but {found}.")
    except _SyntaxError as error:
        for line in error.lines:
            document.add_error_at(line, error.message)
    if document.value is None:
        document.raise_errors()
    return document


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise SuiteError(f"{path}: a suite file may have at most {MAX_BYTES // 1024} KiB. Use a `matrix:`.")
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise SuiteError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SuiteError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


class _Converter:
    """Turns ruamel.yaml's nodes into plain values, and expands aliases and `<<` merges."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._values = 0

    def convert(self, node: Node, place: Place, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self._document.lines.setdefault(place, line)
        # Long text counts as several values, since every alias of it is processed again.
        self._values += 1 + (len(node.value) // 100 if isinstance(node, ScalarNode) else 0)
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _SyntaxError(line, f"aliases expand to more than {limit}. Does an alias contain itself?")
        if isinstance(node, SequenceNode):
            return [self.convert(item, (*place, at), depth + 1) for at, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, place, depth + 1)
        if not isinstance(node, ScalarNode) or str(node.tag).endswith(":null"):
            return None
        text = _join_surrogates(node.value)
        return text if node.style else Unquoted(text)

    def _convert_mapping(self, node: MappingNode, place: Place, depth: int) -> dict[str, Any]:
        # ruamel.yaml's own merging refuses a second `<<`, ignores a quoted one, and expands aliases without limit.
        result: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        merged: list[Node] = []
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            key = _join_surrogates(key_node.value) if isinstance(key_node, ScalarNode) else None
            if key is None:
                self._document.add_error_at(line, "a key must be text. Quote a value that starts with `{`.")
            elif key == "<<":
                merged += value_node.value if isinstance(value_node, SequenceNode) else [value_node]
            elif key in result:
                self._document.add_error_at(line, f"{quoted(key)} is already set on line {first_lines[key]}. Keep one.")
            else:
                first_lines[key] = line
                self._document.lines.setdefault((*place, key), line)
                result[key] = self.convert(value_node, (*place, key), depth)
        for source in merged:
            if isinstance(source, MappingNode):
                result = self.convert(source, place, depth) | result
            else:
                self._document.add_error_at(source.start_mark.line + 1, "`<<` needs a mapping to merge.")
        return result


def _join_surrogates(text: str) -> str:
    """Join surrogate pairs. JSON writes a character beyond U+FFFF as two escapes, which YAML leaves separate."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _SyntaxError(Exception):
    """An error that stops the parsing. `also` lists other lines that have the same error."""

    def __init__(self, line: int, message: str, also: Sequence[int] = ()) -> None:
        self.lines, self.message = [line, *also], message


class _LimitedComposer(Composer):
    """Enforces the size limits during parsing, since the parser is slow and recursive."""

    _level = _written = 0
    line = 1

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.warn_double_anchors = False  # YAML lets an anchor be defined again
        line = self.line = self.parser.peek_event().start_mark.line + 1
        self._level += 1
        self._written += 1
        if self._level > MAX_DEPTH:
            raise _SyntaxError(line, f"a suite may be nested at most {MAX_DEPTH} levels deep.")
        if self._written > MAX_WRITTEN:
            raise _SyntaxError(line, f"a suite may contain at most {MAX_WRITTEN:,} keys and values. Use a `matrix:`.")
        node = super().compose_node(parent, index)
        self._level -= 1
        return node


def _normalise_blanks(text: str) -> str:
    """Replace separating tabs and no-break spaces. Tabs that indent YAML stay, because their width is unknown."""
    text = re.sub(r"\r\n?", "\n", text)
    if text.lstrip().startswith("{"):  # JSON, in whose strings a tab is always escaped
        return text.replace("\t", " ")
    text = _LINE_START.sub(lambda lead: re.sub("[\t\xa0]", " ", lead[0]), text)
    return _LINE_END.sub(lambda tail: " " * len(tail[0]), text)


def _parse(text: str) -> Node | None:
    text = _normalise_blanks(text)
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _LimitedComposer
    try:
        root: Node | None = yaml.compose(text)
    except YAMLError as error:
        raise _explain_yaml_error(error, text) from None
    except (AssertionError, OverflowError, ValueError):  # raised by ruamel.yaml for `%YAML 1.3` and for "\UFFFFFFFF"
        message = "not valid YAML: an unknown version or escape, on this line or the next. Delete it."
        raise _SyntaxError(yaml.composer.line, message) from None
    return root


def _explain_yaml_error(error: YAMLError, text: str) -> _SyntaxError:
    """Reword a parser error as the typing mistake that most likely caused it."""
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    mark, opened = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    context = getattr(error, "context", None) or ""
    line = mark.line + 1 if mark else text[: getattr(error, "position", 0)].count("\n") + 1
    lines = text.split("\n")
    tabbed = [at for at, content in enumerate(lines, 1) if re.match(r" *\t", content)]
    if line in tabbed:
        return _SyntaxError(line, "indented with a tab. YAML needs spaces.", [at for at in tabbed if at > line])
    for words, message in _PARSER_ERRORS.items():
        if words in problem:
            return _SyntaxError(line, message)
    if opened and "quoted scalar" in context:
        return _SyntaxError(opened.line + 1, "a quote that opens on this line is never closed. Close it.")
    if opened and "flow" in context and "node" not in context:
        return _SyntaxError(opened.line + 1, f"a bracket opens on this line and stays open. Line {line}: {problem}.")
    if opened and "simple key" in context:
        line = opened.line + 1
    # The parser often notices a mistake only on the next line.
    for at in (line, line - 1):
        for pattern, message in _TYPOS if 1 <= at <= len(lines) else ():
            if re.match(pattern, lines[at - 1][:500]):
                return _SyntaxError(at, message)
    return _SyntaxError(line, f"not valid YAML: {problem}. Check that this line is indented like its neighbours.")
