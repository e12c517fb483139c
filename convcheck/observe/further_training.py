"""Reads, from the program's stack and source, where it would have built an optimizer and trained once more.

The calls that built the judged optimizer and that are training with it are known. Only their sure repeats are named.
"""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

from convcheck.observe.source import file_and_line

_NOT_PROGRAMS = (f"{Path(__file__).parent.parent}{os.sep}", sysconfig.get_path("stdlib") + os.sep, "<")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.match_case, ast.ExceptHandler)
_EXITS = (ast.Return, ast.Raise, ast.Break, ast.Continue)

Ancestry = list[ast.AST]
"""The nodes from a function's or a module's own down to a call."""


@dataclass(frozen=True)
class Place:
    frame: int
    """Its identity. The frame itself would keep the program's variables alive."""
    code: CodeType
    instruction: int


def places() -> list[Place]:
    """The calls that the program's own code is in, the outermost first."""
    return [Place(id(frame), frame.f_code, frame.f_lasti) for frame in _frames()]


def further_training(built_at: list[Place]) -> list[str]:
    """`built_at` is what `places` gave as the judged optimizer was built."""
    trees = {file: _parsed(file) for file in {x.code.co_filename for x in built_at}}
    builds = [_ancestry(trees[x.code.co_filename], x) for x in built_at]
    found = []
    for depth, (then, frame) in enumerate(zip(built_at, _frames(), strict=False)):
        if then.frame != id(frame) or then.code is not frame.f_code:
            break
        file = then.code.co_filename
        built, trains = builds[depth], _ancestry(trees[file], Place(then.frame, then.code, frame.f_lasti))
        if not built or not trains:
            continue
        if _is_built_on_demand([x for path in builds[depth:] for x in path if x not in trains]):
            continue
        for loop in (x for x in built if x in trains and _has_more_rounds(x, frame)):
            found.append(f"any further round of the loop at {file_and_line(file, _line(loop))}")
        for call in _repeats(built, trains):
            found.append(f"a further call of {ast.unparse(call.func)} at {file_and_line(file, call.lineno)}")
    return found


def _frames() -> list[FrameType]:
    stack = ((frame, frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame, file in stack if not file.startswith(_NOT_PROGRAMS) and "-packages" not in file][::-1]


def _parsed(file: str) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since it was loaded
        return ast.Module([], [])


def _ancestry(tree: ast.AST, place: Place) -> Ancestry:
    _, end_line, _, end_column = next(itertools.islice(place.code.co_positions(), place.instruction // 2, None))
    waiting = [[tree]]
    while waiting:
        path = waiting.pop()
        node = path[-1]
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (end_line, end_column):
            return path
        waiting += [[node, x] if isinstance(node, _SCOPES) else [*path, x] for x in ast.iter_child_nodes(node)]
    return []


def _line(node: ast.AST) -> int:
    return int(getattr(node, "lineno", 0))


def _is_built_on_demand(nodes: Ancestry) -> bool:
    """As under `if optimizer is None`, which the same code would not do again."""
    return any(isinstance(x, ast.If) and not x.orelse and not _is_elif(x, nodes) for x in nodes)


def _is_elif(branch: ast.If, nodes: Ancestry) -> bool:
    return any(isinstance(x, ast.If) and x.orelse == [branch] for x in nodes)


def _has_more_rounds(node: ast.AST, frame: FrameType) -> bool:
    """False too where it is unsure: a loop that can be left early may be one of retries."""
    if isinstance(node, ast.For) and not any(isinstance(x, ast.Break | ast.Return) for x in _in_its_round(node)):
        loop: ast.For | ast.comprehension = node
    elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp):
        loop = node.generators[0]
    else:
        return False
    rounds = _value(loop.iter, frame)
    if not isinstance(rounds, list | tuple | range):  # such as folds from a generator
        return True
    current = _value(loop.target, frame)
    return bool(rounds[1:]) and not (type(current) is type(rounds[-1]) in (int, str) and current == rounds[-1])


def _in_its_round(loop: ast.AST) -> Iterator[ast.AST]:
    """Its parts, but for inner loops and functions, whose exits are their own."""
    for child in ast.iter_child_nodes(loop):
        if not isinstance(child, (ast.For, ast.While, *_SCOPES)):
            yield child
            yield from _in_its_round(child)


def _value(node: ast.AST, frame: FrameType) -> object:
    """What can be known of an expression without running any of the program. None if nothing can."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Attribute(owner, name):
            return getattr(_value(owner, frame), "__dict__", {}).get(name)
        case ast.List(items) | ast.Tuple(items) if not any(isinstance(x, ast.Starred) for x in items):
            return [_value(item, frame) for item in items]
        case ast.Call(ast.Name("enumerate" | "tqdm"), [inner, *_]):
            return _value(inner, frame)
        case ast.Call(ast.Name("range"), arguments):
            bounds = [x for argument in arguments if isinstance(x := _value(argument, frame), int)]
            return range(*bounds) if bounds and len(bounds) == len(arguments) and 0 not in bounds[2:] else None
    return None


def _repeats(built: Ancestry, trains: Ancestry) -> Iterator[ast.Call]:
    """The later calls of the function that trains, where the function that built the optimizer comes first."""
    builder, trainer = _callee(built[-1]), _callee(trains[-1])
    is_built = False
    for call in _later_calls(trains):
        is_built |= _callee(call) == builder
        if is_built and _callee(call) == trainer:
            is_built = False
            yield call


def _callee(call: ast.AST) -> str:
    return ast.dump(call.func) if isinstance(call, ast.Call) else ""


def _later_calls(path: Ancestry) -> Iterator[ast.Call]:
    """Those that follow in this function on no further condition."""
    for parent, child in reversed(list(itertools.pairwise(path))):
        if isinstance(child, _EXITS):
            return
        block = next((x for _, x in ast.iter_fields(parent) if isinstance(x, list) and child in x), [child])
        for later in () if isinstance(parent, ast.BoolOp) else block[block.index(child) + 1 :]:
            yield from _sure_calls(later)
            if not isinstance(later, _SCOPES) and any(map(_may_leave, [later, *_in_its_round(later)])):
                return


def _may_leave(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.exit", "exit", "quit", "os._exit")
    return is_exit or isinstance(node, _EXITS)


def _sure_calls(node: ast.AST) -> Iterator[ast.Call]:
    if not isinstance(node, (*_BRANCHES, *_SCOPES)):
        for child in ast.iter_child_nodes(node):
            yield from _sure_calls(child)
        if isinstance(node, ast.Call):
            yield node
