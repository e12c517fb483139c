"""Reads console output, by one rule: a name that is followed by a number is a value of that name.

The names then get their roles as a table's columns do. So `iter 10: loss 2.5`, `lm loss: 2.5E+00 |`, `{'loss': '2.5'}`
and `10/500 [00:03, loss=2.5]` need no rule each. A line with no step or epoch takes the last one seen.
Numbers under a line of names, as Ultralytics prints them, are first put beside their names.
"""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from convcheck.core.findings import some
from convcheck.logs.column_names import find_best, find_role, is_held_out, is_partial, is_split, is_wanted, split_words
from convcheck.logs.model import LINE, Column, Table, Unreadable
from convcheck.logs.readers.cells import is_number, parse_number
from convcheck.logs.readers.console_ending import find_ending
from convcheck.logs.readers.text import Text

TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\x08+")
_WORD = r"[A-Za-z_][\w/.-]*+"
_PAIR = re.compile(
    rf"""(?<![\w/.])(?P<name>(?:{_WORD}\ ){{0,3}}?{_WORD})
    (?P<link>['"]?\ *[:=]\s*|\ is\ |\ +|(?=\[))['"\[]?\ *(?:tensor\(\[?|np\.float\d+\()?
    (?P<number>(?>[-+]?(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)))
    (?![\w%]|\.\w|:\d)(?:\ ?/\ *\d+)?""",
    re.VERBOSE,
)
_POSITION = re.compile(r"(?<![\w/.])(\d+) ?/ *\d+(?![\w/.]| \d\d:\d\d)")
"""A count with no name, such as a progress bar's 10/500. A date is not one."""
_BAR = re.compile(r"\| (\d+)/\d+ \[")
_UNNAMED_EPOCH = re.compile(r"(?:\[(\d+)(?:/\d+)?\]|Train: (\d+) )\[ *\d+/\d+")
"""The epoch before a position, as in `[3][50/200]`, `[3/9][50/200]` and timm's `Train: 3 [50/200]`."""
_HEADING = re.compile(rf"(?i)\s*(?=.*loss)(?:{_WORD}\s++){{2,}}{_WORD}\s*")
_EMPTY_BAR = re.compile(r"\| 0/\d+ \[")
"""A progress bar that has just been reset still shows the values of its previous round."""
_SPLIT = re.compile(r"(?i)(?<![\w/.-])(?:(train(?:ing)?)|val|valid[a-z]*|eval[a-z]*|test(?:ing)?)(?![\w/.])")
_PREAMBLE = re.compile(r"^(.* )?(INFO|DEBUG|WARNING|\S*/(s|sec|it|step|batch)|s|ms|sec) ")
"""A logger's level, or the unit of the previous number, is no part of a name."""
_NOT_COUNTING = {"per", "best", "of", "max", "total", "num", "warmup", "nan", "skipped", "every", "from"}
"""After these words, as in "time per step", the number is not the current step."""
_MIN_LINES, _MIN_EPOCHS = 3, 20


@dataclass
class _Line:
    values: dict[str, float] = field(default_factory=dict)
    counters: dict[str, tuple[str, float]] = field(default_factory=dict)
    """The name and the number of the step and of the epoch. A position has an empty name."""
    is_held_out: bool = False


def is_console_output(text: Text, named: list[str]) -> bool:
    lines = (_parse_line(TERMINAL_CODES.sub("", line), 0, tuple(named)) for line in text.sample)
    return sum(bool(line.values) for line in lines) >= _MIN_LINES


def read(text: Text, named: list[str]) -> Table:
    series: dict[str, tuple[array[int], array[float]]] = {}
    counters, on_full_lines = _Counters(), set[str]()
    for number, content in _read_lines(text):
        line = _parse_line(content, number, tuple(named))
        counters.follow(line, number)
        if len(line.values) + len(line.counters) > 1:
            on_full_lines.update(line.values)
        for name, value in line.values.items():
            lines, values = series.get(name) or series.setdefault(name, (array("i"), array("d")))
            lines.append(number)
            values.append(value)
    columns = {name: Column(*map(np.asarray, own)) for name, own in series.items()}
    columns = {name: x for name, x in columns.items() if name in [*on_full_lines, *named] or not _is_setting(name, x)}
    losses = [name for name in columns if (find_role(name) or ["loss"])[0] in ("loss", "held_out")]
    if not losses:
        raise Unreadable(_explain_no_loss(text))
    main = max(losses, key=lambda name: (len(columns[name].rows) > 1, not is_held_out(name), len(columns[name].rows)))
    rows = columns[main].rows
    ending = find_ending(text, max(int(columns[name].rows[-1]) for name in losses))
    if len(rows) >= _MIN_LINES:  # a name that is printed only once or twice is then a setting or a summary
        columns = {name: x for name, x in columns.items() if len(x.rows) >= _MIN_LINES or _may_matter(name, x, rows[0])}
    columns |= counters.choose(rows)
    where = f"{len(rows):,} lines, from line {rows[0]:,} to line {rows[-1]:,}" if len(rows) > 1 else f"line {rows[0]:,}"
    return Table(
        {name: partial(Column, x.rows, x.values) for name, x in columns.items()},
        notes=[f"Read as console output. {main} is on {where}."],
        step_columns=[LINE],
        ending=ending,
    )


def _read_lines(text: Text) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A row under a heading such as `Epoch box_loss` becomes `Epoch=3 box_loss=2`."""
    heading: list[str] = []
    for first, block in text.blocks():
        for number, line in enumerate(TERMINAL_CODES.sub("", block).split("\n"), first):
            if _HEADING.fullmatch(line) and _interpret(line.split()[0], False, ())[1] in ("step", "epoch"):
                heading = line.split()
            elif heading and _is_row(cells := line.split(), heading):
                pairs = (f"{name}={cell}" for name, cell in zip(heading, cells, strict=False))
                line = " ".join([*pairs, *cells[len(heading) :]])
            yield number, line


def _is_row(cells: list[str], heading: list[str]) -> bool:
    if len(cells) < len(heading) or not cells[0].replace("/", "").isdigit():
        return False
    return all(is_number(cell) for name, cell in zip(heading, cells, strict=False) if "loss" in name.lower())


def _is_setting(name: str, column: Column) -> bool:
    """Test a name that is always alone on its line. Each start of a program may print `FOCAL_LOSS_GAMMA: 2.0` again."""
    return bool((is_partial(name) or find_best([name], "scale")) and np.ptp(column.values) == 0)


def _explain_no_loss(text: Text) -> str:
    pairs = dict.fromkeys((x["name"], x["number"]) for line in text.sample for x in _PAIR.finditer(line))
    counts = Counter(name for name, number in pairs if "." in number)
    names = [name for name, count in counts.most_common() if count >= _MIN_LINES]
    ending = find_ending(text, 0)
    return (
        "The file holds no table with rows, and no line names a loss beside a number. "
        + (f"{ending.seen} " if ending else "")
        + (f"The values that change are {some(names, 10)}. " if names else "")
        + r"Name the loss with --metric, or describe the lines with --pattern 'step (?P<step>\d+).*loss (?P<loss>\S+)'"
    )


def _may_matter(name: str, column: Column, first_line: int) -> bool:
    return bool(column.rows[-1] >= first_line and (is_held_out(name) or not np.isfinite(column.values).all()))


def _parse_line(text: str, number: int, named: tuple[str, ...]) -> _Line:
    line, unnamed, text = _Line(), "", text.replace("\xa0", " ")
    if _EMPTY_BAR.search(text):
        return line
    end = 0
    for pair in _PAIR.finditer(text):
        if not line.values:
            unnamed, end = f"{unnamed}|{text[end : pair.start()]}", pair.end()
        name, role = _interpret(pair["name"], bool(pair["link"].strip(" is")), named)
        if not role:
            continue
        try:
            value = float(parse_number(pair["number"]) or 0)
        except ValueError:
            if role in ("step", "epoch") or not number:
                continue
            raise Unreadable(f"Line {number} has {pair['number']!r} after {name}. Use --pattern to read it.") from None
        if role in ("step", "epoch"):
            known = line.counters.get(role)
            is_count = math.isfinite(value) and (role == "epoch" or value.is_integer())
            if is_count and (not known or (find_role(name) or ()) < (find_role(known[0]) or ())):
                line.counters[role] = name, value
            continue
        # In "Test set: loss 0.3", the split is named earlier in the line.
        splits = _SPLIT.findall(text, 0, pair.end("name"))
        if role == "loss" and splits and not splits[-1] and not any(map(is_split, split_words(name))):
            name = f"val {name}"
        line.values[name] = value
    line.is_held_out = bool(line.values) and all(map(_is_held_out, line.values))
    if line.values and not line.is_held_out:
        if positions := _POSITION.findall(unnamed) or _BAR.findall(text):
            line.counters.setdefault("step", ("", float(positions[-1])))
        if epoch := _UNNAMED_EPOCH.search(text):
            line.counters.setdefault("epoch", ("epoch", float(epoch[1] or epoch[2])))
    return line


_is_held_out = lru_cache(maxsize=1024)(is_held_out)


@lru_cache(maxsize=1024)
def _interpret(phrase: str, is_assigned: bool, named: tuple[str, ...]) -> tuple[str, str | None]:
    """Return the name in the words before a number, and its role. `is_assigned` says that : or = follows them."""
    words = _PREAMBLE.sub("", phrase).removesuffix(" value").split()
    name = " ".join(words)
    for size in (2, 1):
        found = find_role(counter := " ".join(words[-size:]))
        if found and found[0] in ("step", "epoch"):
            return counter, None if _NOT_COUNTING & set(split_words(" ".join(words[:-size][-1:]))) else found[0]
    found = find_role(name)
    if not found:
        return name, "named" if is_wanted(name, list(named)) else None
    # Prose such as "val_loss improved from inf" has other words between the loss and the number.
    is_adjacent = find_role(words[-1]) or (is_assigned and find_role(" ".join(words[-2:])))
    return name, found[0] if is_adjacent or found[0] in ("scale", "gradient") else None


class _Counters:
    """Records the latest step and epoch for each line that has values, and decides which of them order the lines."""

    def __init__(self) -> None:
        self._names: dict[str, Counter[str]] = {"step": Counter(), "epoch": Counter()}
        self._latest = {"line": 0.0, "step": math.nan, "epoch": math.nan, "step line": 0.0}
        self._recorded = {key: array("d") for key in self._latest}

    def follow(self, line: _Line, number: int) -> None:
        for role, (name, value) in line.counters.items():
            if role == "step" and line.is_held_out and value < self._latest["step"]:
                continue  # it counts held-out batches
            self._latest[role] = value
            self._names[role][name] += 1
            if role == "step":
                self._latest["step line"] = number
        if line.values:
            self._latest["line"] = number
            for key, value in self._latest.items():
                self._recorded[key].append(value)

    def choose(self, loss_lines: np.ndarray) -> dict[str, Column]:
        """Return the columns of the step and the epoch, or of the line number if neither tells the losses apart."""
        lines, steps, epochs, step_lines = map(np.asarray, self._recorded.values())
        rows, at = lines.astype(np.int32), np.searchsorted(lines, loss_lines)
        step, epoch = (max(x, key=x.__getitem__, default="") for x in self._names.values())
        if has_epochs := bool(np.isfinite(epochs[at]).any()):
            epochs = np.nan_to_num(epochs, nan=np.nanmin(epochs) - 1)  # the epoch may be printed only at its end
        has_steps = len(np.unique(step_lines[at])) > 0.9 * len(at) and len(np.unique(steps[at])) > min(len(at) - 1, 1)
        has_steps &= bool(np.isfinite(steps[at]).any())
        if not step:  # a position that goes back within an epoch belongs to another loop, and is no restart
            has_steps &= not np.any((np.diff(steps[at]) < 0) & ~(np.diff(epochs[at]) > 0))
        # A few epochs are too coarse, but are needed if they go back: the file then holds several runs.
        is_fine = len(np.unique(epochs[at])) >= min(len(at), _MIN_EPOCHS)
        has_epochs &= has_steps or is_fine or bool(np.any(np.diff(epochs[at]) < 0))
        columns = {step or "step": Column(rows, steps)} if has_steps else {}
        columns |= {epoch: Column(rows, epochs)} if has_epochs else {}
        return columns or {LINE: Column(rows, lines)}
