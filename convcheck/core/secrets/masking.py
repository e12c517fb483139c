"""Settings as a baseline holds them: with a marker in place of each secret. Masking twice changes nothing more."""

from __future__ import annotations

import re
from typing import Any

from convcheck.core.secrets.names import names_a_secret
from convcheck.core.secrets.spans import MARKER, Span, in_command, in_value, is_named_secret, replaced

_STORED_HASH = re.compile(r"sha256:[0-9a-f]{8}(?![0-9a-f])")
"""What older baselines hold in place of a secret."""
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/\s]*(?=@)|://[^?\s]*\?(?P<query>\S+)")


def masked(name: str, value: str) -> str:
    """A variable's value. Any parameter of a URL may be what grants access."""
    if is_named_secret(name, value):
        return MARKER
    in_urls = [(*found.span("query" if found["query"] else 0), "") for found in _LOGIN_OR_QUERY.finditer(value)]
    return _with_markers(value, [*in_value(value), *in_urls])


def masked_command(words: list[str]) -> list[str]:
    return [_with_markers(word, spans) for word, spans in zip(words, in_command(words), strict=True)]


def masked_arguments(value: Any, *names: str) -> Any:
    """Keyword arguments, however deeply nested. `names` are the keys that lead to the value."""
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
    """A stored marker equals any text, so a baseline outlives a new secret, and a change in what counts as one."""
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
    return _STORED_HASH.sub(MARKER, replaced(word, ((a, b, MARKER) for a, b in fresh)))
