"""Lists the places that the search tries, in the order in which it should prefer them."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator

from convcheck.core.frames import is_library_file
from convcheck.core.places import LinePlace, parse_place
from convcheck.trace.search import Survey

Suspect = tuple[str | None, str | None]
"""A module and a FILE:LINE that a finding or the shadow step blames."""
ReadFile = Callable[[str], list[str]]

_SINGLE_SUSPECTS = 3
"""This many of the likeliest layers are tried alone, before all layers of their kind."""
_LAYER_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def list_candidates(suspects: list[Suspect], survey: Survey, read: ReadFile) -> tuple[list[str], list[str]]:
    """Return the narrow and the wide candidates. The last of the wide ones keep the whole forward pass in fp32."""
    parents = {name.rsplit(".", depth)[0] for name in survey.modules for depth in range(1, name.count(".") + 1)}
    layers = [x for x in survey.modules if x not in parents and x not in survey.models]

    # The line of a library's layer is one that the user cannot edit, or else the one that calls the layer.
    closed = set(layers) - set(survey.own_modules)
    blamed = [module if module in closed else _find_statement(source, read) for module, source in suspects]
    first = [*blamed[:_SINGLE_SUSPECTS], *map(_for_all_blocks, blamed)]
    own_lines = _unique(x for _, x in suspects if x and not is_library_file(x))
    scopes = _unique(find_scope(x, read) for x in [*own_lines, *survey.model_calls])
    nearby = [statement for scope in scopes for statement in _list_statements(scope, read)]
    # Single blocks of a long stack would crowd the list, and the stack follows them anyway.
    blocks = sorted((x for x in parents if not x.rpartition(".")[2].isdecimal()), key=lambda x: (-x.count("."), x))

    def is_partial(place: str) -> bool:
        return not calls_model(place, survey)

    narrow = _unique([*first, *map(_for_all_blocks, layers), *nearby])
    wide = _unique([*filter(is_partial, scopes), *map(_for_all_blocks, blocks), *survey.models, *scopes])
    return list(filter(is_partial, narrow)), wide


def calls_model(place: str, survey: Survey) -> bool:
    """Whether the place has a line that calls a whole model, which is then kept with it."""
    return isinstance(x := parse_place(place), LinePlace) and any(map(x.contains, survey.model_calls))


def join_adjacent(places: list[str]) -> list[list[str]]:
    """Group the places that are consecutive lines of one file. `name_group` gives each group as one place."""
    parsed = list(map(parse_place, places))
    groups = [[x.text] for x in parsed if not isinstance(x, LinePlace)]
    previous = None
    for place in sorted((x for x in parsed if isinstance(x, LinePlace)), key=lambda x: (x.file, x.lines.start)):
        if previous and previous.file == place.file and place.lines.start <= previous.lines.stop:
            groups[-1].append(place.text)
        else:
            groups.append([place.text])
        previous = place
    return groups


def name_group(group: list[str]) -> str:
    places = [x for x in map(parse_place, group) if isinstance(x, LinePlace)]
    return _name_lines(places[0].file, places[0].lines[0], max(x.lines[-1] for x in places)) if places else group[0]


def _for_all_blocks(place: str | None) -> str | None:
    """Turn `blocks.7.norm` into `blocks.*.norm`. A last index stays, since a Sequential's layers are of any kind."""
    return place if place is None or ":" in place else _LAYER_INDEX.sub("*", place)


def _unique(places: Iterable[str | None]) -> list[str]:
    return [x for x in dict.fromkeys(places) if x]


def _name_lines(file: str, first: int, last: int | None) -> str:
    return f"{file}:{first}" if last in (None, first) else f"{file}:{first}-{last}"


def _find_statement(source: str | None, read: ReadFile) -> str | None:
    """Widen a line to its whole statement."""
    around = _list_enclosing(source, read)
    if not around or hasattr(around[-1], "body"):
        return source
    return _name_lines(str(source).rpartition(":")[0], around[-1].lineno, around[-1].end_lineno)


def find_block(place: LinePlace, read: ReadFile) -> LinePlace:
    """Return the fewest lines around a place that can be indented under `with`: an `if` needs its `else` too."""
    first, last, text = place.lines[0], place.lines[-1], read(place.file)
    statements, blocks = _parse(place.file, read), []
    bodies = [getattr(x, part, []) for x in statements for part in ("body", "orelse", "finalbody")]
    bodies += [y.body for x in statements for y in (*getattr(x, "handlers", []), *getattr(x, "cases", []))]
    for body in (*bodies, [x for x in statements if x.col_offset == 0]):
        if met := [x for x in body if x.lineno <= last and first <= (x.end_lineno or x.lineno)]:
            line, lines = text[met[0].lineno - 1], range(met[0].lineno, (met[-1].end_lineno or 0) + 1)
            begins_line = not line[: met[0].col_offset].strip() and not re.match(r"\s*elif\b", line)
            blocks += [lines] if begins_line and first in lines and last in lines else []
    lines = min(blocks, key=len, default=place.lines)
    return LinePlace(_name_lines(place.file, lines[0], lines[-1]), place.file, lines)


def find_scope(source: str, read: ReadFile) -> str | None:
    """Return the body of the function that the line is in. Outside functions, that of its `with` block or loop."""
    around = _list_enclosing(source, read)
    functions = [x.body for x in around if isinstance(x, ast.FunctionDef)]
    bodies = functions or [x.body for x in around if isinstance(x, ast.With | ast.For | ast.While)]
    return _name_lines(source.rpartition(":")[0], bodies[-1][0].lineno, bodies[-1][-1].end_lineno) if bodies else None


def _list_statements(scope: str, read: ReadFile) -> Iterator[str]:
    place = parse_place(scope)
    assert isinstance(place, LinePlace)
    for x in _parse(place.file, read):
        if x.lineno in place.lines and isinstance(x, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return):
            yield _name_lines(place.file, x.lineno, x.end_lineno)


def _list_enclosing(source: str | None, read: ReadFile) -> list[ast.stmt]:
    """Return the statements that contain a FILE:LINE, the outermost first."""
    file, _, line = (source or ":0").rpartition(":")
    return [x for x in _parse(file, read) if x.lineno <= int(line) <= (x.end_lineno or x.lineno)]


def _parse(file: str, read: ReadFile) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(read(file)))
    except (SyntaxError, ValueError):  # the program may run under a newer Python
        return []
    return sorted((x for x in ast.walk(tree) if isinstance(x, ast.stmt)), key=lambda x: (x.lineno, x.col_offset))
