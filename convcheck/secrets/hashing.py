"""Secrets as a baseline holds them: as short hashes. Each function here leaves its own result unchanged."""

from __future__ import annotations

import hashlib
from typing import Any

from convcheck.secrets.names import names_a_secret
from convcheck.secrets.spans import HASH, Span, in_command, in_value, is_secret_whole, replaced


def masked(name: str, value: str) -> str:
    """A variable's value."""
    return _hash(value) if is_secret_whole(name, value) or any(in_value(value)) else value


def masked_command(words: list[str]) -> list[str]:
    return [_with_hashes(word, spans) for word, spans in zip(words, in_command(words), strict=True)]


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
        return _hash(value)
    return masked_command([*names[-1:], value])[-1]


def same_value(stored: Any, current: Any) -> bool:
    """A stored hash equals the text that it was made of, so a baseline outlives a change in what counts as a secret."""
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(same_value, stored, current))
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(same_value(stored[key], current[key]) for key in stored)
    if stored == current or not (isinstance(stored, str) and isinstance(current, str)):
        return bool(stored == current)
    found = HASH.search(stored)
    if not found or not current.startswith(stored[: found.start()]):
        return False
    ends = range(found.start(), len(current) + 1)
    fitting = (end for end in ends if _hash(current[found.start() : end]) == found[0])
    return any(same_value(stored[found.end() :], current[end:]) for end in fitting)


def _with_hashes(word: str, spans: list[Span]) -> str:
    hashes = [found.span() for found in HASH.finditer(word)]
    fresh = [(a, b) for a, b, _ in spans if not any(a < end and begin < b for begin, end in hashes)]
    return replaced(word, ((a, b, _hash(word[a:b])) for a, b in fresh))


def _hash(value: str) -> str:
    if HASH.fullmatch(value):
        return value
    return f"sha256:{hashlib.sha256(value.encode(errors='surrogatepass')).hexdigest()[:8]}"
