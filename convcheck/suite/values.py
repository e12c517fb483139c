"""The kinds of value in a suite, as people type them."""

from __future__ import annotations

import contextlib
import difflib
import math
import re
import shlex
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

NOTHING = ("none", "off", "no", "false")

_POWER = re.compile(r"([1-9]\d{0,2})(?:\.0?)?\s*(?:\*\*|\^)\s*(-?\d{1,2})")
_WHOLE = re.compile(r"[+-]?\d{1,30}")
_LABEL = re.compile(r"0\d+|\d+(_\d+)*_(\d{1,2}|\d{4,})(_\d+)*")  # 007 and 2024_01 are not meant as numbers
_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_BARE_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""", re.DOTALL)


class Unquoted(str):
    """Text that stood in the file without quotes."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), use_attribute_docstrings=True)

    can_be_switched_off: ClassVar[tuple[str, ...]] = ()
    """Keys for which an empty value means off, and so overrides an inherited one."""

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields, kept = cls.model_fields, cls.can_be_switched_off
        return {key: x for key, x in given.items() if x is not None or key not in fields or key in kept}


def shown(value: Any) -> str:
    """A value as an error message quotes it."""
    if isinstance(value, (list, dict)):
        return "a list" if isinstance(value, list) else "a mapping"
    text = "" if value is None else str(value)
    if len(text) > 60:
        return f"`{text[:60]}...`"
    return f"`{text}`" if text else "empty"


def closest(word: str, known: Iterable[str]) -> str | None:
    by_plain = {name.lower().replace("-", "_"): name for name in sorted(known)}
    close = difflib.get_close_matches(word[:200].lower().replace("-", "_"), by_plain, n=1)
    return by_plain[close[0]] if close else None


def suggestion(word: str, known: Iterable[str]) -> str:
    return f" Did you mean `{close}`?" if (close := closest(word, known)) else ""


def number(value: Any) -> Any:
    """The number that a text spells, or else the text."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    if power := _POWER.fullmatch(text):
        return int(power[1]) ** int(power[2])
    if _WHOLE.fullmatch(text.replace("_", "")):
        return int(text.replace("_", ""))
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    return value


def _share_or_percentage(value: Any) -> Any:
    percentage = number(value.strip()[:-1]) if isinstance(value, str) and value.strip().endswith("%") else None
    if isinstance(percentage, (int, float)):
        return percentage / 100
    if isinstance(share := number(value), (int, float)) and 1 <= share < math.inf:
        raise ValueError(f"{share:g} could mean {share:g}% or {100 * share:g}%. Write it with a percent sign.")
    return share


def typed(value: Any) -> Any:
    """For values whose kind no key announces, such as a factory's arguments."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    # Quotes keep these as text. So does a second validation, in the trainer.
    if isinstance(value, Unquoted) and (value == "None" or value.lower() in _BARE_WORDS):
        return _BARE_WORDS.get(value.lower())
    text = str(value)
    return text if _LABEL.fullmatch(text[:100]) else {"true": True, "false": False}.get(text.lower(), number(text))


def spelled(allowed: Iterable[str], **aliases: str) -> BeforeValidator:
    """One of the allowed words, in any case, with `-` or `_`."""
    words = list(allowed)
    known = {word.lower().replace("-", "_"): word for word in words} | aliases

    def choose(value: Any) -> str:
        if isinstance(value, (list, dict)):
            raise ValueError(f"takes one of {', '.join(words)}. For several cases, use a `matrix:`.")
        text = str(value).strip()
        if found := known.get(text.lower().replace("-", "_").removeprefix("torch.")):
            return found
        if (lettered := text.replace("0", "O", 1)) in words and text.startswith("0"):
            raise ValueError(f"`{text}` starts with a zero. Did you mean `{lettered}`, with the letter O?")
        raise ValueError(f"{shown(text)} is not one of {', '.join(words)}.{suggestion(text, words)}")

    return BeforeValidator(choose)


def one_of(*words: str, **aliases: str) -> tuple[Any, ...]:
    """Annotations for a key that takes one of these words. Editors offer them, and let other spellings pass."""
    kinds = ["string", "boolean"] if "false" in aliases else "string"
    return spelled(words, **aliases), WithJsonSchema({"type": kinds, "examples": list(words)})


def listed(value: Any) -> Any:
    """A list may be written as its items, with commas or spaces between them, or as a Python tuple."""
    return re.findall(r"[^\s,]+", value.strip().strip("()[]")) if isinstance(value, str) else value


def _flag_or_modules(value: Any) -> bool | list[str]:
    with contextlib.suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    names = listed(value)
    for name in names if isinstance(names, list) else [None]:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{shown(name or value)} is no module's name. Use true, false, or a list like [timm].")
    return list(names)


def switched_off(value: Any) -> Any:
    return None if str(value).strip().lower() in NOTHING else value


def split_command(value: Any) -> Any:
    if not isinstance(value, str):
        return value

    # A backslash that continues a line. Outside a `|` block, YAML has already turned the line break into a space.
    def unbroken(found: re.Match[str]) -> str:
        folded = found[0] == "\\ " and value[found.start() - 1 : found.start()] == " "
        return " " if folded or found[0] == "\\\n" else found[0]

    text = _QUOTED.sub(unbroken, value)
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\N{NO-BREAK SPACE}"
    try:
        words = list(lexer)
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}.") from None
    _refuse_shell_syntax(_QUOTED.sub("''", text).split(), words)
    return words


def _refuse_shell_syntax(unquoted: list[str], words: list[str]) -> None:
    first = words[0] if words else ""
    if first in ("cd", "export", "source"):
        raise ValueError(f"no shell runs this, so there is no `{first}`. Use `cwd:`, `env:`, or `bash -c '...'`.")
    if re.match(r"[A-Za-z_]\w*=", first):
        raise ValueError(f"no shell runs this, so `{first.split('=')[0]}=...` sets nothing. Put it under `env:`.")
    for word in unquoted:
        if shell := re.search(r"^[\d&]?>>?(&\d)?|^<$|^\|\|?|&&|[;&]$", word):
            raise ValueError(
                f"no shell runs this, so `{shell[0]}` would be an argument. Use `bash -c '...'` or a script."
            )
        if variable := re.search(r"\$(\{[A-Z_]\w*\}|[A-Z_]\w*|\()", word):
            raise ValueError(
                f"no shell runs this, so `{variable[0]}` stays as it is. Spell it out, or use `bash -c '...'`."
            )
        if curly := re.search("(?:^|=)([\u2018\u201c])|^([\u2013\u2014])", word):
            raise ValueError(f"`{curly[1] or curly[2]}` comes from a word processor. Type plain quotes and hyphens.")


def _has_program(words: list[str]) -> list[str]:
    if not words[0].strip():
        raise ValueError("names no program. Write one such as `python train.py`.")
    return words


def _seconds(value: Any) -> Any:
    timed = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", value.strip().lower()) if isinstance(value, str) else None
    # `ms` is no plural of `m`.
    unit = timed and (_UNITS.get(timed[2]) or (len(timed[2]) > 2 and _UNITS.get(timed[2].removesuffix("s"))))
    return float(timed[1]) * unit if timed and unit else number(value)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("has a NUL character, which no path, argument or variable can hold. Delete it.")
    return text


def _name(value: Any) -> Any:
    # macOS and some editors store an accent apart from its letter.
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value


def _variable(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError("is no name for a variable. Write `NAME: value`.")
    return name


def _empty_is_text(value: Any) -> Any:
    if value is None:
        raise ValueError("has no value. For an empty one, write `''`.")
    return value


def _either(*kinds: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(kinds)})


Whole = Annotated[int, BeforeValidator(number), _either("integer", "string")]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(number), _either("integer", "string")]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(number), _either("number", "string")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(number), _either("number", "string")]
ShareOfLoss = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_share_or_percentage), _either("number", "string")
]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(number), _either("number", "string")]
Seconds = Annotated[float, Field(gt=0, le=10**6), BeforeValidator(_seconds), _either("number", "string")]
Flag = Annotated[bool, _either("boolean", "string", "integer")]
Preload = Annotated[
    bool | list[str], BeforeValidator(_flag_or_modules), _either("boolean", "string", "integer", "array")
]
Text = Annotated[str, AfterValidator(_without_nul), _either("string", "number", "boolean")]
Name = Annotated[
    str, Field(min_length=1, max_length=200), BeforeValidator(_name), _either("string", "number", "boolean")
]
Command = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(split_command),
    AfterValidator(_has_program),
    _either("string", "array"),
]
Paths = Annotated[
    list[Annotated[Text, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    _either("string", "array"),
]
Environment = dict[Annotated[str, AfterValidator(_variable)], Annotated[Text, BeforeValidator(_empty_is_text)]]
Arguments = Annotated[dict[str, Any], BeforeValidator(typed)]
