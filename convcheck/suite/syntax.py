"""Parses YAML within limits, and says what was mistyped when it does not parse."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.nodes import Node

MOST_DEPTH = 32
MOST_WRITTEN = 10_000

# A line's indentation, its dashes and its key. Text pasted from a web page has no-break spaces there.
_LEAD = re.compile(r"^([ \xa0]*+)((?:-[ \t\xa0]++)*+(?:[\w<.$-]++:[ \t\xa0]++)?)", re.MULTILINE)
_TAIL = re.compile(r"(?<![ \t])[ \t]++(?=#|$)", re.MULTILINE)

_SLIPS = (
    (r"\s*```", "this is a Markdown fence. Delete the line."),
    (r"<{7} |={7}$|>{7} ", "this is a merge conflict's marker. Resolve the conflict."),
    (r"\s*-[A-Za-z]\w*:", "a list item needs a space after its `-`."),
    (r"[\s-]*\w+:[^\s/:]", "a key needs a space after its `:`."),
    (r"[\s-]*\w+\s*[=\uff1a]", "a key is followed by `: `, as in `steps: 40`."),
    (r"[\s-]*\w+:\s+\{(python|scratch)\}", "text that starts with `{` must be quoted."),
    (r"[\s-]*\w+:\s+[^\s'\"{\[][^#]*: ", "text with `: ` in it must be quoted, and each key needs a line of its own."),
)
_PROBLEMS = {
    "another document": "a file holds one suite. Move what follows this `---` to a file of its own.",
    "undefined alias": "this alias has no `&anchor` above it. Define one, or quote text that starts with `*`.",
    "unacceptable character": "there is a control character on this line. Delete it.",
    "unknown escape": "in double quotes a backslash starts an escape. Use single quotes.",
    r"character '\t'": "YAML allows no tab here. Use a space.",
}


class Malformed(Exception):
    """A fault that ends the reading. `also` holds further lines that have the same fault."""

    def __init__(self, line: int, message: str, also: Sequence[int] = ()) -> None:
        self.lines, self.message = [line, *also], message


class _Composer(Composer):
    """Stops at a limit while it reads, since the parser is slow and recursive."""

    _level = _written = 0
    line = 1

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.warn_double_anchors = False  # YAML lets an anchor be defined again
        line = self.line = self.parser.peek_event().start_mark.line + 1
        self._level += 1
        self._written += 1
        if self._level > MOST_DEPTH:
            raise Malformed(line, f"a suite may be nested at most {MOST_DEPTH} levels deep.")
        if self._written > MOST_WRITTEN:
            raise Malformed(line, f"a suite may spell out at most {MOST_WRITTEN:,} keys and values. Use a `matrix:`.")
        node = super().compose_node(parent, index)
        self._level -= 1
        return node


def _with_plain_spaces(text: str) -> str:
    """Spaces for the other blanks that separate things, except tabs that indent YAML: their width is anyone's guess."""
    text = re.sub(r"\r\n?", "\n", text)
    if text.lstrip().startswith("{"):  # JSON, in whose strings a tab is always escaped
        return text.replace("\t", " ")
    text = _LEAD.sub(lambda lead: re.sub("[\t\xa0]", " ", lead[0]), text)
    return _TAIL.sub(lambda tail: " " * len(tail[0]), text)


def parse(text: str) -> Node | None:
    text = _with_plain_spaces(text)
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer
    try:
        root: Node | None = yaml.compose(text)
    except YAMLError as error:
        raise _explained(error, text) from None
    except (AssertionError, OverflowError, ValueError):  # ruamel.yaml's answer to `%YAML 1.3` and to "\UFFFFFFFF"
        message = "not valid YAML: an unknown version or escape, on this line or the next. Delete it."
        raise Malformed(yaml.composer.line, message) from None
    return root


def _explained(error: YAMLError, text: str) -> Malformed:
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    mark, opened = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    context = getattr(error, "context", None) or ""
    line = mark.line + 1 if mark else text[: getattr(error, "position", 0)].count("\n") + 1
    lines = text.split("\n")
    tabbed = [at for at, content in enumerate(lines, 1) if re.match(r" *\t", content)]
    if line in tabbed:
        return Malformed(line, "indented with a tab. YAML needs spaces.", [at for at in tabbed if at > line])
    for words, message in _PROBLEMS.items():
        if words in problem:
            return Malformed(line, message)
    if opened and "quoted scalar" in context:
        return Malformed(opened.line + 1, "a quote that opens on this line is never closed. Close it.")
    if opened and "flow" in context and "node" not in context:
        return Malformed(opened.line + 1, f"a bracket opens on this line, and on line {line} YAML {problem}.")
    if opened and "simple key" in context:
        line = opened.line + 1
    # The parser often notices a slip only on the next line.
    for at in (line, line - 1):
        for slip, message in _SLIPS if 1 <= at <= len(lines) else ():
            if re.match(slip, lines[at - 1][:500]):
                return Malformed(at, message)
    return Malformed(line, f"not valid YAML: {problem}. Check that this line is indented like its neighbours.")
