"""Baselines get committed and reports get published, so neither may hold a secret from the environment."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping


def _is_secret(name: str, value: str) -> bool:
    named = re.search("TOKEN(?!IZER)|SECRET|KEY|PASS|CREDENTIAL|AUTH", name.upper())
    return bool(named or re.search(r"://[^/]*@|://.*\?", value))


def masked(name: str, value: str) -> str:
    """A value that may be a secret stands as a hash, which still shows when it changes."""
    return f"sha256:{hashlib.sha256(value.encode()).hexdigest()[:8]}" if _is_secret(name, value) else value


def without_secrets(text: str, environment: Mapping[str, str]) -> str:
    for name, value in sorted(environment.items(), key=lambda item: -len(item[1])):
        if len(value) >= 6 and _is_secret(name, value):
            text = text.replace(value, f"[{name}]")
    return text
