"""Finds the secrets in a text, by their form or by the name that precedes them.

The forms are those of a URL's password, a webhook, a well-known token or a private key. A name is read word by word, so
`keypoints`, `bypass` and `author` mark nothing. Training code also has harmless names such as `sort_key` and
`eos_token`. For these, the word before `key`, `token` or `pass` decides, or else whether the value looks random.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


Span = tuple[int, int, str]
"""The start and end of a secret in a text, and the name to show in its place."""

MARKER = "[secret]"
_SCHEME = r"(?i:Bearer|Basic|Token) +"
_FORMS = [
    ("password", r"(?<=://)[^\s/:@]{0,200}:(?P<secret>[^\s/]{1,500})@"),
    # A password with an unescaped `/`. In a web URL, digits before a `/` are a port, and `@` may be in the path.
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
# `name=`, `"name": `, `Name: ` and `--name `, as in a shell, JSON, YAML, Python and HTTP.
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
"""A reference such as `$TOKEN`, which a shell or a config will look up, and which is not itself a secret."""


def find_by_form(text: str) -> Iterator[Span]:
    """Find secrets by their form alone. This is safe in any text: a traceback's `token=args.token` does not match."""
    for name, form in _FORMS:
        yield from ((*found.span("secret"), name) for found in re.finditer(form, text))
    for found in _PARAMETER.finditer(text):
        if names_a_secret(found["name"], found["secret"], variable=True):
            yield (*found.span("secret"), "key")


def find_in_printed_settings(text: str) -> Iterator[Span]:
    """Find secrets in a printed config. Only literals count, so that a traceback keeps `token=args.token`."""
    for found in _PRINTED.finditer(text):
        yield from _find_if_named(found["name"], text, *found.span("quoted" if found["quoted"] else "bare"))


def find_in_value(text: str) -> Iterator[Span]:
    """Find secrets in a variable or one word of a command, such as `--token=X`, a header, JSON or a shell script."""
    yield from find_by_form(text)
    if bearer := re.fullmatch(r"Bearer +(\S+)", text):
        yield (*bearer.span(1), "bearer token")
    for found in _NAME.finditer(text):
        if span := _value_after(found):
            yield from _find_if_named(found["name"], text, *span)


def find_in_command(words: list[str]) -> Iterator[list[Span]]:
    """Yield the secrets of each word of a command."""
    for before, word in zip(["", *words], words, strict=False):
        is_value = _takes_next_word(before) and not word.startswith("--")
        marked = list(_find_if_named(before, word, 0, len(word))) if is_value else []
        yield marked or list(find_in_value(word))


def is_entirely_secret(name: str, value: str) -> bool:
    """Whether a variable's whole value is secret. That includes a URL with a login or a query."""
    return is_named_secret(name, value) or bool(re.search(r"://[^/]*@|://.*\?", value))


def is_named_secret(name: str, value: str) -> bool:
    return name not in ("PWD", "OLDPWD") and names_a_secret(name, value, variable=True)


def split_fields(value: str) -> Iterator[str]:
    """Yield the parts that a program may print alone: the strings of a JSON value, or the end of `name:password`."""
    if value.lstrip().startswith(("{", "[")):
        for found in _QUOTED.finditer(value):
            if not value[found.end() :].lstrip().startswith(":"):
                yield found["a"] or found["b"] or ""
    elif login := re.fullmatch(r"[\w.@-]+:(?!//)(\S+)", value):
        yield login[1]


def replace_spans(text: str, spans: Iterable[Span], start: int = 0) -> str:
    """Return the text from `start` on, with each span replaced by its name. Overlapping spans are merged."""
    parts: list[str] = []
    at = start
    for begin, end, replacement in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > at and (begin >= at or not parts):
            parts += [text[at:begin], replacement]
        at = max(at, end)
    return "".join([*parts, text[at:]])


def _takes_next_word(name: str) -> bool:
    """Whether the word is a flag, or a config key as in `--opts WANDB.API_KEY X`, and not a word of prose."""
    return bool(re.fullmatch(r"[\w.-]+", name)) and (name.startswith("-") or name.isupper() or bool({*"._"} & {*name}))


def _find_if_named(name: str, text: str, begin: int, end: int) -> Iterator[Span]:
    value = text[begin:end]
    if _REFERENCE.fullmatch(value):
        return
    if names_a_secret(name, value, variable=name.isupper() and "." not in name):
        yield begin, end, name
    elif _LOGIN.fullmatch(name) and (login := re.fullmatch(r"(?!\d+:\d+$)[\w.@\\-]*:(?!//)(.+)", value)):
        yield from _find_if_named(f"{name} password", text, begin + login.start(1), end)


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


# The words of a setting's name.
_SURE = re.compile(
    r"\w*(?:passw(?:or)?ds?|passphrase|secrets?|credentials?|webhooks?|pwd)|creds?|psw|dsn|jwt|bearer|cookies?"
    r"|authorization|conn(?:ection)?str(?:ing)?|hookurl"
)
_AMBIGUOUS = re.compile(r"\w*token|tokens|keys?|pass|pw|pat|o?auth|sas|sig|signature")
_SERVICES = _any_of(
    "access account admin api app auth aws azure client comet db deploy encryption ftp gh github gitlab gpg hf hub"
    " licen[cs]e mysql neptune openai pg priv private proxy redis registry secret service signing smtp ssh sas"
    " subscription wandb"
)
_OF_A_SERVICE = re.compile(rf"(?:\w*api|{_SERVICES}+)(?:tokens?|keys?|pass|pw|pat|auth)")
_OF_TRAINING = re.compile(
    _any_of(
        "audio backward blank bos cache caption checkpoint ckpt class cls column content data dict end eod eos eot"
        " eval feature first forward group high id image index initializer input instance label last loss low mask max"
        " metric min model monitor multi next num output pad padding per placeholder primary prompt query register"
        " second sep single sort sos special split start state stop target text train two unk val video vision"
    )
)
_PROPERTIES = re.compile(
    _any_of(
        "backend count dim dir dropout enabled env file folder format helper json len length limit method mode name"
        " path prob py rate ratio sh size sock stdin timeout toml txt type ya?ml"
    )
)
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|none|null|[01]|")
_NUMBER_OR_SPECIAL_TOKEN = re.compile(r"-?\d{1,5}|-?\d*\.\d+|\d+e-?\d+|<.*>|\[[A-Z]+\]")


def names_a_secret(name: str, value: str, variable: bool = False) -> bool:
    """Whether the name marks this value as secret. A `key` is more often secret in a variable than in a flag."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or _SWITCH.fullmatch(value):
        return False
    pairs = list(zip(["", *words], words, strict=False))
    sure = any(_is_sure(word) or _is_sure_pair(before, word) for before, word in pairs)
    if not sure and not any(map(_AMBIGUOUS.fullmatch, words)):
        return False
    before, last = pairs[-1]
    if _PROPERTIES.fullmatch(last):  # as in key_dim and TOKEN_FILE
        return not value.startswith(("/", ".", "~")) and (_looks_random(value) or (sure and value.startswith("{")))
    if sure:
        return True
    usual = variable or name == "--key" or last not in ("key", "sig", "signature")
    if usual and _AMBIGUOUS.fullmatch(last) and not last.endswith(("keys", "tokens")):
        is_pin = last in ("pass", "pw") and value.isdecimal() and len(value) >= 4
        if not _OF_TRAINING.fullmatch(before) and not _OF_TRAINING.fullmatch(last.removesuffix("token")):
            return is_pin or not _NUMBER_OR_SPECIAL_TOKEN.fullmatch(value)
    return _looks_random(value)


def _is_sure(word: str) -> bool:
    return bool(_SURE.fullmatch(word) or _OF_A_SERVICE.fullmatch(word))


def _is_sure_pair(before: str, word: str) -> bool:
    return bool(_OF_A_SERVICE.fullmatch(before + word) or re.fullmatch(r"conn\w*str(ing)?|hookurl", before + word))


def _looks_random(value: str) -> bool:
    """Whether the value looks generated, which `val_loss`, `resnet50v2` and `MultiHeadAttention` do not."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    return any(not re.fullmatch(r"(?:[a-z]{1,19}+)?(?:[A-Z][a-z]{2,19}+)*+\d{0,4}|[A-Z]{1,19}", run) for run in runs)
