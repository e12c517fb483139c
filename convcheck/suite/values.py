"""The kinds of value in a suite, as people type them."""

from __future__ import annotations

import contextlib
import difflib
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

_POWER = re.compile(r"(\d{1,3})\s*(?:\*\*|\^)\s*(-?\d{1,2})")
_WHOLE = re.compile(r"[+-]?\d{1,30}")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def number(value: Any) -> Any:
    """The number that a text spells, or else the text."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if (power := _POWER.fullmatch(text)) and int(power[1]):
        return int(power[1]) ** int(power[2])
    if _WHOLE.fullmatch(text.replace("_", "")):
        return int(text.replace("_", ""))
    with contextlib.suppress(ValueError):
        if any(map(str.isdigit, text)):
            return float(text)
    return value


def typed(value: Any) -> Any:
    """For values whose kind no key announces, such as a factory's arguments."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return {"true": True, "false": False}.get(value.lower(), number(value)) if isinstance(value, str) else value


def spelled(allowed: Iterable[str], **aliases: str) -> BeforeValidator:
    """One of the allowed words, in any case, with `-` or `_`."""
    words = list(allowed)
    known = {word.lower().replace("-", "_"): word for word in words} | aliases

    def choose(value: Any) -> str:
        text = str(value).strip()
        if found := known.get(text.lower().replace("-", "_").removeprefix("torch.")):
            return found
        if (lettered := text.replace("0", "O", 1)) in words:
            raise ValueError(f"`{text}` starts with a zero. Did you mean `{lettered}`, with the letter O?")
        raise ValueError(f"`{text}` is not one of {', '.join(words)}.{suggestion(text, words)}")

    return BeforeValidator(choose)


def listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def split_command(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    lexer = shlex.shlex(value.replace("\\\n", " "), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}.") from None
    unquoted = re.sub(r"""'[^']*'|"[^"]*"|\\.""", "x", value).split()
    if shell := next((word for word in unquoted if re.fullmatch(r"&&|\|\|?|;|\d?>>?(&\d)?|<|&", word)), None):
        raise ValueError(f"no shell runs this, so `{shell}` would be an argument. Use `bash -c '...'` or a script.")
    if words and re.match(r"[A-Za-z_]\w*=", words[0]):
        raise ValueError(f"no shell runs this, so `{words[0].split('=')[0]}=...` sets nothing. Put it under `env:`.")
    return words


def _seconds(value: Any) -> Any:
    timed = re.fullmatch(r"([\d.]+)\s*(s|m|min|h)", value.strip()) if isinstance(value, str) else None
    return float(timed[1]) * {"s": 1, "m": 60, "min": 60, "h": 3600}[timed[2]] if timed else number(value)


def _either(*kinds: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(kinds)})


Whole = Annotated[int, BeforeValidator(number), _either("integer", "string")]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(number), _either("integer", "string")]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(number), _either("number", "string")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(number), _either("number", "string")]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(number), _either("number", "string")]
Seconds = Annotated[float, Field(gt=0, le=10**6), BeforeValidator(_seconds), _either("number", "string")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$"), _either("string", "number", "boolean")]
Name = Annotated[str, Field(min_length=1, max_length=200), _either("string", "number")]
Command = Annotated[list[Text], Field(min_length=1), BeforeValidator(split_command), _either("string", "array")]
Environment = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text]
Arguments = Annotated[dict[str, Any], BeforeValidator(typed)]
