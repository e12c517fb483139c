"""Takes the secrets that a run was given out of whatever is said about it."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from convcheck.core.secrets.spans import (
    Span,
    by_form,
    fields,
    in_command,
    in_printed_settings,
    in_value,
    is_secret_whole,
    replaced,
)

_WORD = re.compile(r"[A-Za-z][a-z]{0,13}")
_STAND_IN = re.compile(r"\[[\w .-]+\]")
_BEFORE_DATA, _AFTER_DATA = tuple("/=:_'\""), tuple('/@_"')


class Secrets:
    def __init__(self, environments: Iterable[Mapping[str, str]], commands: Iterable[list[str]] = ()) -> None:
        self._names: dict[str, str] = {}
        """By the pattern that finds the secret, as its first group."""
        self.longest = 0
        """In bytes."""
        for name, value in dict.fromkeys(item for environment in environments for item in environment.items()):
            if is_secret_whole(name, value):
                self._add(name, value, name)
            for begin, end, _ in in_value(value):
                self._add(name, value[begin:end], f"{name} {value[:begin]}")
        for words in commands:
            for before, word, spans in zip(["", *words], words, in_command(words), strict=False):
                for begin, end, name in spans:
                    self._add(name, word[begin:end], f"{before} {word[:begin]}")

    def hidden(self, text: str, start: int = 0, end: int | None = None) -> str:
        """A part of a program's text. Call it before the text is cut or indented, or a secret is not found."""
        return replaced(text[:end], (span for span in self._spans(text) if end is None or span[0] < end), start)

    def command_line(self, words: Iterable[str]) -> str:
        # Each word before it is quoted; and then the whole, since a short secret is known only by the flag before it.
        return self.hidden(shlex.join(map(self.hidden, words)))

    def hidden_in_names(self, text: str) -> str:
        """For names that are compared with a baseline's. A short or wordlike secret could match one by chance."""
        spans = ((a, b, name) for a, b, name in self._spans(text) if b - a >= 8 and not _WORD.fullmatch(text[a:b]))
        return replaced(text, spans)

    def hidden_in_prose(self, text: str) -> str:
        """For convcheck's own sentences. A password such as `test` is hidden only in a path, a URL or quotes.

        To blank it elsewhere would spoil the sentence, and tell the password to anyone who can guess the word.
        """

        def is_prose(begin: int, end: int) -> bool:
            is_data = text.endswith(_BEFORE_DATA, 0, begin) or text.startswith(_AFTER_DATA, end)
            return not is_data and bool(_WORD.fullmatch(text[begin:end]))

        return replaced(text, (span for span in self._spans(text) if not is_prose(*span[:2])))

    def _spans(self, text: str) -> list[Span]:
        spans = [
            (*found.span(1), name) for pattern, name in self._names.items() for found in re.finditer(pattern, text)
        ]
        # Of spans that are alike the first wins, so a name comes before a form.
        unknown = [*by_form(text), *in_printed_settings(text)]
        spans += [(a, b, name) for a, b, name in unknown if not _STAND_IN.fullmatch(text[a:b])]
        return [(a, b, f"[{name}]") for a, b, name in spans]

    def _add(self, name: str, secret: str, lead: str) -> None:
        """`lead` is the text that stood before the secret."""
        secret = secret.strip()
        last_word = "".join(re.findall(r"[^\W_]+", lead[-200:])[-1:])
        for value in filter(None, [secret, *(field for field in fields(secret) if len(field) >= 6)]):
            for spelling in _spellings(value):
                self._names.setdefault(_pattern(spelling, last_word), name)
                self.longest = max(self.longest, len(spelling.encode(errors="replace")))


def _pattern(value: str, word_before: str) -> str:
    """The shorter a value, the more must fit around it, or it would be found all over a log."""
    found = f"({re.escape(value)})"
    if len(value) < (6 if value.isdecimal() else 4):
        return rf"(?i:{re.escape(word_before)})\W{{1,8}}{found}(?![^\W_])"
    if len(value) < 6 or _WORD.fullmatch(value):
        # An escape or a colour code may end in a letter or a digit.
        return rf"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})|(?<=\dm)){found}(?![^\W_])"
    return found


def _spellings(value: str) -> Iterator[str]:
    readings = [value]
    with contextlib.suppress(ValueError):  # it may have stood in JSON, and that in JSON again
        for _ in range(2):
            readings.append(json.loads(f'"{readings[-1]}"'))
    for reading in dict.fromkeys(readings):
        yield from (reading, repr(reading)[1:-1], json.dumps(reading)[1:-1], unquote(reading))
        yield from (quote(reading, safe=safe, errors="replace") for safe in ("", "/"))
        yield quote_plus(reading, errors="replace")
        # Each line counts alone, since a launcher puts its rank before every line.
        yield from (line for line in map(str.strip, re.split(r"\r|\n|\\n", reading)) if len(line) >= 8)
