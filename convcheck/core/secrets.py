"""Keeps secrets out of baselines, which get committed, and out of reports and logs, which get published.

`Secrets` replaces each secret in a report or a log with its name, as in `[HF_TOKEN]`. The `masked` functions replace it
in a baseline's settings with `[secret]`, and never with a hash, from which a weak secret could be guessed.
`secret_patterns.py` decides what is a secret.
"""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from convcheck.core.secret_patterns import (
    MARKER,
    Span,
    find_by_form,
    find_in_command,
    find_in_printed_settings,
    find_in_value,
    is_entirely_secret,
    is_named_secret,
    names_a_secret,
    replace_spans,
    split_fields,
)

_WORD = re.compile(r"[A-Za-z][a-z]{0,13}")
_STAND_IN = re.compile(r"\[[\w .-]+\]")
_BEFORE_DATA, _AFTER_DATA = tuple("/=:_'\""), tuple('/@_"')

_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/\s]*(?=@)|://[^?\s]*\?(?P<query>\S+)")


class Secrets:
    """The secrets in a run's environment and commands, and the means to remove them from any text."""

    def __init__(self, environments: Iterable[Mapping[str, str]], commands: Iterable[list[str]] = ()) -> None:
        self._names: dict[str, str] = {}
        """Maps a regex, whose first group matches a secret, to that secret's name."""
        self.longest = 0
        """The length of the longest secret, in bytes."""
        for name, value in dict.fromkeys(item for environment in environments for item in environment.items()):
            if is_entirely_secret(name, value):
                self._add(name, value, name)
            for begin, end, _ in find_in_value(value):
                self._add(name, value[begin:end], f"{name} {value[:begin]}")
        for words in commands:
            for before, word, spans in zip(["", *words], words, find_in_command(words), strict=False):
                for begin, end, name in spans:
                    self._add(name, word[begin:end], f"{before} {word[:begin]}")

    def hidden(self, text: str, start: int = 0, end: int | None = None) -> str:
        """Return `text[start:end]` without its secrets. Cutting or indenting the text first can leave one unmasked."""
        return replace_spans(text[:end], (span for span in self._spans(text) if end is None or span[0] < end), start)

    def command_line(self, words: Iterable[str]) -> str:
        # Mask each word before quoting it, and then the whole line, since a short secret matches only by its flag.
        return self.hidden(shlex.join(map(self.hidden, words)))

    def hidden_in_names(self, text: str) -> str:
        """Hide secrets in names that are compared with a baseline's, except short ones that could match by chance."""
        spans = ((a, b, name) for a, b, name in self._spans(text) if b - a >= 8 and not _WORD.fullmatch(text[a:b]))
        return replace_spans(text, spans)

    def hidden_in_prose(self, text: str) -> str:
        """Hide secrets in convcheck's own sentences. A password such as `test` is hidden only in paths and quotes.

        Hiding it elsewhere would spoil the sentence, and reveal the password to anyone who can guess the missing word.
        """

        def is_prose(begin: int, end: int) -> bool:
            is_data = text.endswith(_BEFORE_DATA, 0, begin) or text.startswith(_AFTER_DATA, end)
            return not is_data and bool(_WORD.fullmatch(text[begin:end]))

        return replace_spans(text, (span for span in self._spans(text) if not is_prose(*span[:2])))

    def _spans(self, text: str) -> list[Span]:
        spans = [
            (*found.span(1), name) for pattern, name in self._names.items() for found in re.finditer(pattern, text)
        ]
        # If two spans are equal the first is used, so a known secret's name is preferred to a generic one.
        unknown = [*find_by_form(text), *find_in_printed_settings(text)]
        spans += [(a, b, name) for a, b, name in unknown if not _STAND_IN.fullmatch(text[a:b])]
        return [(a, b, f"[{name}]") for a, b, name in spans]

    def _add(self, name: str, secret: str, lead: str) -> None:
        """Register a secret in all its spellings. `lead` is the text that preceded it."""
        secret = secret.strip()
        last_word = "".join(re.findall(r"[^\W_]+", lead[-200:])[-1:])
        for value in filter(None, [secret, *(field for field in split_fields(secret) if len(field) >= 6)]):
            for spelling in _spellings(value):
                self._names.setdefault(_pattern(spelling, last_word), name)
                self.longest = max(self.longest, len(spelling.encode(errors="replace")))


def _pattern(value: str, word_before: str) -> str:
    """Return a pattern for the value. A short one must also match its context, or it would be found everywhere."""
    found = f"({re.escape(value)})"
    if len(value) < (6 if value.isdecimal() else 4):
        return rf"(?i:{re.escape(word_before)})\W{{1,8}}{found}(?![^\W_])"
    if len(value) < 6 or _WORD.fullmatch(value):
        # An escape or a colour code may end in a letter or a digit.
        return rf"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})|(?<=\dm)){found}(?![^\W_])"
    return found


def _spellings(value: str) -> Iterator[str]:
    readings = [value]
    with contextlib.suppress(ValueError):  # the value may have been JSON-escaped once or twice
        for _ in range(2):
            readings.append(json.loads(f'"{readings[-1]}"'))
    for reading in dict.fromkeys(readings):
        yield from (reading, repr(reading)[1:-1], json.dumps(reading)[1:-1], unquote(reading))
        yield from (quote(reading, safe=safe, errors="replace") for safe in ("", "/"))
        yield quote_plus(reading, errors="replace")
        # Each line of a multi-line secret is matched separately, since a launcher puts its rank before every line.
        yield from (line for line in map(str.strip, re.split(r"\r|\n|\\n", reading)) if len(line) >= 8)


def masked(name: str, value: str) -> str:
    """Return a variable's value as a baseline stores it. A URL loses its query, which may grant access."""
    if is_named_secret(name, value):
        return MARKER
    in_urls = [(*found.span("query" if found["query"] else 0), "") for found in _LOGIN_OR_QUERY.finditer(value)]
    return _with_markers(value, [*find_in_value(value), *in_urls])


def masked_command(words: list[str]) -> list[str]:
    return [_with_markers(word, spans) for word, spans in zip(words, find_in_command(words), strict=True)]


def masked_arguments(value: Any, *names: str) -> Any:
    """Mask keyword arguments, however deeply nested. `names` are the keys that lead to the value."""
    if isinstance(value, dict):
        return {key: masked_arguments(item, *names, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        items = [masked_arguments(item, *names) for item in value]
        return masked_command(items) if all(isinstance(item, str) for item in items) else items
    if not isinstance(value, str):
        return value
    if any(names_a_secret(name, value) for name in names):
        return MARKER
    return masked_command([*names[-1:], value])[-1]


def same_value(stored: Any, current: Any) -> bool:
    """Compare a stored setting with the current one. A marker matches any text, so a new secret is not a change."""
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(same_value, stored, current))
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(same_value(stored[key], current[key]) for key in stored)
    if isinstance(stored, str) and isinstance(current, str):
        return bool(re.fullmatch(".*".join(map(re.escape, stored.split(MARKER))), current, re.DOTALL))
    return bool(stored == current)


def _with_markers(word: str, spans: list[Span]) -> str:
    markers = [found.span() for found in re.finditer(re.escape(MARKER), word)]
    fresh = [(a, b) for a, b, _ in spans if not any(a < end and begin < b for begin, end in markers)]
    return replace_spans(word, ((a, b, MARKER) for a, b in fresh))
