"""Finds where secrets stand in a text: by their form, or after a name that marks them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from convcheck.core.secrets.names import names_a_secret

Span = tuple[int, int, str]
"""Where a secret stands in a text, and what to call it."""

MARKER = "[secret]"
_SCHEME = r"(?i:Bearer|Basic|Token) +"
_FORMS = [
    ("password", r"(?<=://)[^\s/:@]{0,200}:(?P<secret>[^\s/]{1,500})@"),
    # With a `/` that should have been escaped. On the web, digits before one are a port, and `@` may be in the path.
    (
        "password",
        r"(?<=://)(?!(?i:(?<=http://)|(?<=https://))[^\s/:@]{0,200}:\d{1,5}[/?#])[^\s/:@\[]{0,200}:"
        r"""(?P<secret>(?:(?!://)[^\s"'@]|@(?![\w-]+[.:])){1,500})@""",
    ),
    ("user", r"(?<=://)(?P<secret>[\w.~%-]{20,500})@"),
    (
        "webhook",
        r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|webhook\.office\.com/\w+|/bot(?=\d+:))"
        r"/?(?P<secret>[\w/:@-]{8,})",
    ),
    (
        "token",
        r"(?<![\w-])(?P<secret>(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-(?=[\w-]*\d))[\w-]{20,}"
        r"|hf_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)",
    ),
    ("bearer token", r"Bearer (?P<secret>[\w.~+/=-]{16,})"),
    ("authorization", rf"""(?i:authorization)[\\"']*[:=] *[\\"']*{_SCHEME}(?P<secret>[\w.~+/=-]+)"""),
    ("private key", r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>.+?)(?:-----END|\Z))"),
]
_PARAMETER = re.compile(r"""[?&;](?P<name>[\w-]{1,60})=(?=(?P<secret>[^\s&;"']{1,5000}))""")
# `name=`, `"name": `, `Name: ` and `--name `: the ways of a shell, JSON, YAML, Python and HTTP.
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})"""
    r"""(?:(?P<equals>=)|(?P<colon>\\*["']\s*:\s*|: +|:(?=[^/]))|\\*["'], *(?=\\*["'][^-])|(?<=\w) +(?!-))"""
)
_QUOTED = re.compile(
    rf"""(?s)(?P<quote>["'])(?:{_SCHEME})?(?P<a>(?:(?!(?P=quote))[^\\]|\\.)*+)(?P=quote)"""
    rf"""|(?P<escaped>\\+["'])(?:{_SCHEME})?(?P<b>.*?)(?<!\\)(?P=escaped)"""
)
_BARE = re.compile(rf"""(?:{_SCHEME})?(?P<value>[^\s"';&]+)""")
_BARE_FIELD = re.compile(rf"""(?:{_SCHEME})?(?P<value>[^\s"',}}\]]+)""")
_PRINTED = re.compile(
    r"""(?<![\w.-])(?=[\w.-]{0,80}?(?i:key|token|secret|pass|pwd|credential))(?P<name>[\w.-]{1,80})["']?(?:=|: *| = )"""
    r"""(?:["'](?P<quoted>[^\s"'{$]{4,500})["']|(?=[\w+/=-]*\d)(?P<bare>[\w+/=-]{8,500})(?![\w.(\[]))"""
)
_LOGIN = re.compile(r"-u|(?:.*[-_.])?(?:user(?:name)?|login)", re.IGNORECASE)
_REFERENCE = re.compile(r"\$(?:[({].*|[A-Z_][A-Z0-9_]*)")
"""What a shell or a config will look up."""


def by_form(text: str) -> Iterator[Span]:
    """Those that can be told in any text, even a traceback, where `token=args.token` holds none."""
    for name, form in _FORMS:
        yield from ((*found.span("secret"), name) for found in re.finditer(form, text))
    for found in _PARAMETER.finditer(text):
        if names_a_secret(found["name"], found["secret"], variable=True):
            yield (*found.span("secret"), "key")


def in_printed_settings(text: str) -> Iterator[Span]:
    """Where a program prints its config. Only a literal counts, so that a traceback keeps `token=args.token`."""
    for found in _PRINTED.finditer(text):
        yield from _marked(found["name"], text, *found.span("quoted" if found["quoted"] else "bare"))


def in_value(text: str) -> Iterator[Span]:
    """In a variable or one word of a command, which may be `--token=X`, a header, JSON or a script for a shell."""
    yield from by_form(text)
    if bearer := re.fullmatch(r"Bearer +(\S+)", text):
        yield (*bearer.span(1), "bearer token")
    for found in _NAME.finditer(text):
        if span := _value_after(found):
            yield from _marked(found["name"], text, *span)


def in_command(words: list[str]) -> Iterator[list[Span]]:
    """For each of its words."""
    for before, word in zip(["", *words], words, strict=False):
        is_value = _takes_next_word(before) and not word.startswith("--")
        marked = list(_marked(before, word, 0, len(word))) if is_value else []
        yield marked or list(in_value(word))


def is_secret_whole(name: str, value: str) -> bool:
    """Of a variable. Any parameter of a URL may be what grants access."""
    return is_named_secret(name, value) or bool(re.search(r"://[^/]*@|://.*\?", value))


def is_named_secret(name: str, value: str) -> bool:
    return name not in ("PWD", "OLDPWD") and names_a_secret(name, value, variable=True)


def fields(value: str) -> Iterator[str]:
    """The texts in a JSON value, and the password in `name:password`. A program may print one alone."""
    if value.lstrip().startswith(("{", "[")):
        for found in _QUOTED.finditer(value):
            if not value[found.end() :].lstrip().startswith(":"):
                yield found["a"] or found["b"] or ""
    elif login := re.fullmatch(r"[\w.@-]+:(?!//)(\S+)", value):
        yield login[1]


def replaced(text: str, spans: Iterable[Span], start: int = 0) -> str:
    """The text from `start` on, with each span replaced by its third item. Spans that overlap go together."""
    parts: list[str] = []
    at = start
    for begin, end, replacement in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > at and (begin >= at or not parts):
            parts += [text[at:begin], replacement]
        at = max(at, end)
    return "".join([*parts, text[at:]])


def _takes_next_word(name: str) -> bool:
    """A flag, or a config's key as in `--opts WANDB.API_KEY X`. A word of prose does not."""
    return bool(re.fullmatch(r"[\w.-]+", name)) and (name.startswith("-") or name.isupper() or bool({*"._"} & {*name}))


def _marked(name: str, text: str, begin: int, end: int) -> Iterator[Span]:
    value = text[begin:end]
    if _REFERENCE.fullmatch(value):
        return
    if names_a_secret(name, value, variable=name.isupper() and "." not in name):
        yield begin, end, name
    elif _LOGIN.fullmatch(name) and (login := re.fullmatch(r"(?!\d+:\d+$)[\w.@\\-]*:(?!//)(.+)", value)):
        yield from _marked(f"{name} password", text, begin + login.start(1), end)


def _value_after(found: re.Match[str]) -> tuple[int, int] | None:
    text, at, name = found.string, found.end(), found["name"]
    if not (found["equals"] or found["colon"] or _takes_next_word(name)):
        return None
    is_header = "-" in name and not text.endswith("/", 0, found.start())
    if found["colon"] == ":" and not is_header:  # as in `module:function` and `//user:password`
        return None
    starts_word = bool(found["equals"]) and not text[: found.start()].strip("+")
    if starts_word and name.startswith("-"):  # the shell has already split it off
        return at, len(text)
    if quoted := _QUOTED.match(text, at):
        return quoted.span("a" if quoted["quote"] else "b")
    if text.startswith(("{", "["), at):
        return at, _end_of_brackets(text, at)
    if starts_word and "." in name:
        return at, len(text)
    bare = (_BARE_FIELD if found["colon"] else _BARE).match(text, at)
    return bare.span("value") if bare else None


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for found in re.compile(r'"(?:[^"\\]|\\.)*+"|\\.|[][{}]').finditer(text, start):
        depth += (found[0] in ("{", "[")) - (found[0] in ("}", "]"))
        if depth == 0:
            return found.end()
    return len(text)
