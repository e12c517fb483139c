"""The types of the values in a suite, as pydantic annotations that accept the ways people write them.

For example, a number may be `1e-4` or `2**16`, a time may be `30 min`, and a command may be one string. The types are
at the end of the file.
"""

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

from convcheck.core.causes import CAUSES, traits
from convcheck.core.places import parse_place

OFF_WORDS = ("none", "off", "no", "false")
_ABOUT_THE_CHECK = ("unexpected-pass", "ended-early", "unused-acceptance", "files")

_POWER = re.compile(r"([1-9]\d{0,2})(?:\.0?)?\s*(?:\*\*|\^)\s*(-?\d{1,2})")
_WHOLE = re.compile(r"[+-]?\d{1,30}")
_LABEL = re.compile(r"0\d+|\d+(_\d+)*_(\d{1,2}|\d{4,})(_\d+)*")  # 007 and 2024_01 are not meant as numbers
_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_BARE_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_NO_SHELL = "commands run without a shell"
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""", re.DOTALL)


class Unquoted(str):
    """A string that was written without quotes."""


class Section(BaseModel):
    """A mapping in a suite file. Unknown keys are errors, and a key without a value has its default."""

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


def quoted(value: Any) -> str:
    """Format a value for an error message."""
    if isinstance(value, (list, dict)):
        return "a list" if isinstance(value, list) else "a mapping"
    text = "" if value is None else str(value)
    if len(text) > 60:
        return f"`{text[:60]}...`"
    return f"`{text}`" if text else "empty"


def find_closest(word: str, known: Iterable[str]) -> str | None:
    by_plain = {name.lower().replace("-", "_"): name for name in sorted(known)}
    close = difflib.get_close_matches(word[:200].lower().replace("-", "_"), by_plain, n=1)
    return by_plain[close[0]] if close else None


def suggestion(word: str, known: Iterable[str]) -> str:
    return f" Did you mean `{close}`?" if (close := find_closest(word, known)) else ""


def parse_number(value: Any) -> Any:
    """Convert a string to a finite number. Anything else is returned unchanged, for pydantic to report."""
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


def _parse_share(value: Any) -> Any:
    percentage = parse_number(value.strip()[:-1]) if isinstance(value, str) and value.strip().endswith("%") else None
    if isinstance(percentage, (int, float)):
        return percentage / 100
    if isinstance(share := parse_number(value), (int, float)) and 1 <= share < math.inf:
        raise ValueError(f"{share:g} could mean {share:g}% or {100 * share:g}%. Write it with a percent sign.")
    return share


def infer_types(value: Any) -> Any:
    """Guess the types of values that have no schema, such as `model_args`."""
    if isinstance(value, dict):
        return {key: infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer_types(item) for item in value]
    if not isinstance(value, str):
        return value
    # Only unquoted words are converted, so a second validation in the trainer leaves strings alone.
    if isinstance(value, Unquoted) and (value == "None" or value.lower() in _BARE_WORDS):
        return _BARE_WORDS.get(value.lower())
    text = str(value)
    return (
        text if _LABEL.fullmatch(text[:100]) else {"true": True, "false": False}.get(text.lower(), parse_number(text))
    )


def _word_validator(allowed: Iterable[str], **aliases: str) -> BeforeValidator:
    """Accept one of the allowed words, in upper or lower case, with `-` or `_`."""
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
        raise ValueError(f"{quoted(text)} is not one of {', '.join(words)}.{suggestion(text, words)}")

    return BeforeValidator(choose)


def one_of(*words: str, **aliases: str) -> tuple[Any, ...]:
    """Return the annotations for a key that takes one of these words. Editors suggest them, but allow others."""
    kinds = ["string", "boolean"] if "false" in aliases else "string"
    return _word_validator(words, **aliases), WithJsonSchema({"type": kinds, "examples": list(words)})


def parse_list(value: Any) -> Any:
    """Accept a list that is written as one string: `a, b`, `a b` or `(a, b)`."""
    return re.findall(r"[^\s,]+", value.strip().strip("()[]")) if isinstance(value, str) else value


def _parse_preload(value: Any) -> bool | list[str]:
    with contextlib.suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    names = parse_list(value)
    for name in names if isinstance(names, list) else [None]:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{quoted(name or value)} is not a module name. Use true, false, or a list like [timm].")
    return list(names)


def parse_off(value: Any) -> Any:
    return None if str(value).strip().lower() in OFF_WORDS else value


def split_command(value: Any) -> Any:
    """Split a command by a shell's quoting rules, and refuse syntax that only a shell could run."""
    if not isinstance(value, str):
        return value

    # Remove line-continuation backslashes. Outside a `|` block, YAML has already replaced the line break by a space.
    def join_lines(found: re.Match[str]) -> str:
        folded = found[0] == "\\ " and value[found.start() - 1 : found.start()] == " "
        return " " if folded or found[0] == "\\\n" else found[0]

    text = _QUOTED.sub(join_lines, value)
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
        raise ValueError(
            f"{_NO_SHELL}, so `{first}` does not work. Use `bash -c '...'`. In a suite, `cwd:` and `env:` are simpler."
        )
    if re.match(r"[A-Za-z_]\w*=", first):
        raise ValueError(
            f"{_NO_SHELL}, so `{first.split('=')[0]}=...` sets nothing. Write `env` before it. In a suite, you can put "
            "it under `env:`."
        )
    for word in unquoted:
        if shell := re.search(r"^[\d&]?>>?(&\d)?|^<$|^\|\|?|&&|[;&]$", word):
            raise ValueError(f"{_NO_SHELL}, so `{shell[0]}` would be an argument. Use `bash -c '...'` or a script.")
        if variable := re.search(r"\$(\{[A-Z_]\w*\}|[A-Z_]\w*|\()", word):
            raise ValueError(
                f"{_NO_SHELL}, so `{variable[0]}` is not expanded. Write its value, or use `bash -c '...'`."
            )
        if curly := re.search("(?:^|=)([\u2018\u201c])|^([\u2013\u2014])", word):
            raise ValueError(f"`{curly[1] or curly[2]}` comes from a word processor. Type plain quotes and hyphens.")


def _require_program(words: list[str]) -> list[str]:
    if not words[0].strip():
        raise ValueError("names no program. Write one such as `python train.py`.")
    return words


def _parse_seconds(value: Any) -> Any:
    timed = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", value.strip().lower()) if isinstance(value, str) else None
    # `ms` is not the plural of `m`.
    unit = timed and (_UNITS.get(timed[2]) or (len(timed[2]) > 2 and _UNITS.get(timed[2].removesuffix("s"))))
    return float(timed[1]) * unit if timed and unit else parse_number(value)


def _refuse_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("has a NUL character, which no path, argument or variable can hold. Delete it.")
    return text


def _normalise_name(value: Any) -> Any:
    # macOS and some editors store an accent as a separate character.
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value


def _require_variable_name(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError("is not a valid variable name. Write `NAME: value`.")
    return name


def _require_value(value: Any) -> Any:
    if value is None:
        raise ValueError("has no value. For an empty one, write `''`.")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _require_place(text: str) -> str:
    return parse_place(text.strip()).text


def _require_acceptance(text: str) -> str:
    cause, separator, place = text.partition("@")
    if not separator:
        raise ValueError(f"{quoted(text)} is not CAUSE@PLACE, such as `precision-loss@train.py:35` or `schedule@*`.")
    if cause not in CAUSES:
        raise ValueError(f"{quoted(cause)} is not a cause.{suggestion(cause, CAUSES)}")
    if traits(cause).unproven or cause in _ABOUT_THE_CHECK:
        raise ValueError(f"`{cause}` is about the check and not about training, so it cannot be accepted.")
    return f"{cause}@{_require_place(place)}"


def _json_types(*kinds: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(kinds)})


Whole = Annotated[int, BeforeValidator(parse_number), _json_types("integer", "string")]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(parse_number), _json_types("integer", "string")]
Amount = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(parse_number), _json_types("number", "string")
]
Positive = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_number), _json_types("number", "string")
]
ShareOfLoss = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_parse_share), _json_types("number", "string")
]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(parse_number), _json_types("number", "string")]
Seconds = Annotated[float, Field(gt=0, le=10**6), BeforeValidator(_parse_seconds), _json_types("number", "string")]
Flag = Annotated[bool, _json_types("boolean", "string", "integer")]
Preload = Annotated[
    bool | list[str], BeforeValidator(_parse_preload), _json_types("boolean", "string", "integer", "array")
]
Text = Annotated[str, AfterValidator(_refuse_nul), _json_types("string", "number", "boolean")]
Name = Annotated[
    str,
    Field(min_length=1, max_length=200),
    BeforeValidator(_normalise_name),
    _json_types("string", "number", "boolean"),
]
Command = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(split_command),
    AfterValidator(_require_program),
    _json_types("string", "array"),
]
Paths = Annotated[
    list[Annotated[Text, Field(min_length=1)]],
    BeforeValidator(_as_list),
    _json_types("string", "array"),
]
Places = Annotated[
    list[Annotated[Text, AfterValidator(_require_place)]],
    BeforeValidator(_as_list),
    _json_types("string", "number", "array"),
]
Acceptances = Annotated[
    list[Annotated[Text, AfterValidator(_require_acceptance)]],
    BeforeValidator(_as_list),
    _json_types("string", "array"),
]
Environment = dict[
    Annotated[str, AfterValidator(_require_variable_name)], Annotated[Text, BeforeValidator(_require_value)]
]
Arguments = Annotated[dict[str, Any], BeforeValidator(infer_types)]
