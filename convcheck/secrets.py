"""Baselines get committed and reports get published, so neither may hold a secret.

A secret is known by its name (a variable, a flag, a key) or by its form (a URL's password, a webhook, a private key).
A baseline holds a hash of it, which still shows when it changes. A report holds its name.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

Span = tuple[int, int, str]
"""Where a secret stands in a text, and what to call it."""

_HASH = re.compile(r"sha256:[0-9a-f]{8}")
# Stored baselines hold hashes of whatever this has ever matched, so it may only grow.
_VARIABLE = re.compile(
    r"TOKEN(?!IZER)|SECRET|KEY|PASS|CREDENTIAL|AUTH|WEBHOOK|COOKIE|BEARER|SIGNATURE|CONN(ECTION)?_?STR|.(?<!^OLD)PWD"
    r"|(^|_)(PAT|PW|PSW|DSN|JWT|SAS|CREDS?|HOOK_URL)(_|$)"
)
# Stricter, since a command is full of names such as --max-tokens, --eos-token and --label-key.
_NO_SECRET = "bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|max|min|num|special|placeholder|initializer"
_OPTION = re.compile(
    rf"(?:^|[-_.])(?:token(?<!{'[-_]token)(?<!'.join(_NO_SECRET.split('|'))}[-_]token)|secret|pass(?:word|wd|phrase)|pwd|pat"
    r"|credentials?|auth|webhook(?:[-_]url)?|dsn|conn(?:ection)?[-_]?str(?:ing)?"
    r"|(?:api|access|secret|private|auth|account|license|wandb|comet|sas)[-_]?key(?:[-_]id)?)$|^key$|(?<=[a-z])Token$",
    re.IGNORECASE,
)
_QUOTED_OR_BARE = r"""(?:"(?P<a>[^"]+)"|'(?P<b>[^']+)'|(?P<c>[^\s"';&]+))"""
_ASSIGNMENT = re.compile(rf"(?<![\w.-])(?P<name>[\w.-]{{1,80}})(?:=|(?<=\w) +(?!-)){_QUOTED_OR_BARE}")
_FORMS = {
    "password": r"(?<=://)[^\s/:@]{0,200}:(?P<secret>[^\s/]{1,500})@",
    "user": r"(?<=://)(?P<secret>[\w.~%-]{20,500})@",
    "webhook": r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|webhook\.office\.com/\w+|/bot(?=\d+:))"
    r"/?(?P<secret>[\w/:@-]{8,})",
    "key": r"(?i:[?&;](?:\w{0,30}[-_])?(?:token|sig|signature|key|secret|password|pwd|accountkey|credential)=)"
    r"(?P<secret>[^\s&;\"']+)",
    "token": r"(?<![\w-])(?P<secret>(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-(?=[\w-]*\d))[\w-]{20,}"
    r"|hf_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)",
    "bearer token": r"Bearer (?P<secret>[\w.~+/=-]{16,})",
    "private key": r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>.+?)(?:-----END|\Z))",
}


def _by_form(text: str) -> Iterator[Span]:
    for name, form in _FORMS.items():
        yield from ((*found.span("secret"), name) for found in re.finditer(form, text))


def _is_secret_variable(name: str, value: str) -> bool:
    return bool(_VARIABLE.search(name.upper()) or re.search(r"://[^/]*@|://.*\?", value) or any(_in_word(value)))


def _in_word(word: str) -> Iterator[Span]:
    """One word of a command may be `--token=X`, `db.password=X`, or a whole script for a shell."""
    yield from _by_form(word)
    at = 0
    while found := _ASSIGNMENT.search(word, at):
        name, value = found["name"], str(found.lastgroup)
        assigned = word[found.end("name")] == "="
        named = _OPTION.search(name) or (assigned and name.isupper() and _VARIABLE.search(name))
        if named and (assigned or name.startswith("-")) and not found[value].startswith("$"):
            whole = found.start() == 0 and assigned and name.startswith("-")  # the shell has already split it off
            yield (found.end("name") + 1, len(word), name) if whole else (*found.span(value), name)
        at = found.end("name")


def _in_command(words: list[str]) -> Iterator[list[Span]]:
    for before, word in zip(["", *words], words, strict=False):
        is_value = re.fullmatch(r"--?[\w.-]+", before) and _OPTION.search(before.lstrip("-")) and word[:2] != "--"
        yield [(0, len(word), before)] if is_value and word else list(_in_word(word))


def _replaced(text: str, spans: Iterable[tuple[int, int, str]], start: int = 0) -> str:
    """The text from `start` on, with each span replaced by its third item. Spans that overlap go together."""
    parts: list[str] = []
    at = start
    for begin, end, replacement in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > at and (begin >= at or not parts):
            parts += [text[at:begin], replacement]
        at = max(at, end)
    return "".join([*parts, text[at:]])


def _hash(value: str) -> str:
    if _HASH.fullmatch(value):
        return value
    return f"sha256:{hashlib.sha256(value.encode(errors='surrogatepass')).hexdigest()[:8]}"


def masked(name: str, value: str) -> str:
    """A variable's value, as a baseline holds it. Like those below, it leaves its own result unchanged."""
    return _hash(value) if _is_secret_variable(name, value) else value


def masked_command(words: list[str]) -> list[str]:
    pairs = zip(words, _in_command(words), strict=True)
    return [_replaced(word, ((a, b, _hash(word[a:b])) for a, b, _ in spans)) for word, spans in pairs]


def masked_arguments(value: Any, name: str = "") -> Any:
    """Keyword arguments, however deeply nested."""
    if isinstance(value, dict):
        return {key: masked_arguments(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked_arguments(item, name) for item in value]
    if isinstance(value, str):
        return _hash(value) if _OPTION.search(name) else masked_command([value])[0]
    return value


class Secrets:
    """Those that a run was given, to be taken out of whatever is said about it."""

    def __init__(self, environments: Iterable[Mapping[str, str]], commands: Iterable[list[str]] = ()) -> None:
        self._names: dict[str, str] = {}
        for name, value in dict.fromkeys(item for environment in environments for item in environment.items()):
            if _is_secret_variable(name, value):
                self._add(name, value)
                for begin, end, _ in _in_word(value):  # a program may print a URL's password alone
                    self._add(name, value[begin:end])
        for words in commands:
            for word, spans in zip(words, _in_command(words), strict=True):
                for begin, end, name in spans:
                    self._add(name, word[begin:end])
                # The built-in trainer's one argument is JSON, which holds the factories' arguments.
                for name, value in re.findall(r'"([\w.-]+)":("(?:[^"\\]|\\.)*")', word):
                    if _OPTION.search(name):
                        self._add(name, value[1:-1])

    @property
    def longest(self) -> int:
        return max((len(value.encode(errors="replace")) for value in self._names), default=0)

    def _add(self, name: str, value: str) -> None:
        value = value.strip()
        # A shorter value would match all over a log. Only a password is likely to be that short.
        is_password = re.search("PASSW|PWD", name.upper()) and not value.isdecimal() and value.lower() != "true"
        if len(value) >= (4 if is_password else 6):
            spellings = [value, repr(value)[1:-1], json.dumps(value)[1:-1], unquote(value)]
            spellings.append(quote(value, safe="", errors="replace"))
            # Each line counts alone, since a launcher puts its rank before every line.
            lines = [line.strip() for line in re.split(r"\r|\n|\\n", value)]
            for spelling in [*spellings, *(line for line in lines if len(line) >= 8)]:
                self._names.setdefault(spelling, name)

    def hidden(self, text: str, start: int = 0) -> str:
        """The text from `start` on. Call it before the text is cut or indented, or a secret is no longer found."""
        spans = [span for span in _by_form(text) if not _HASH.fullmatch(text[span[0] : span[1]])]
        for value, name in self._names.items():
            spans += [(*found.span(), name) for found in re.finditer(re.escape(value), text)]
        # Of spans that begin together, the longest wins, and of those a name wins over a form.
        return _replaced(text, ((a, b, f"[{name}]") for a, b, name in reversed(spans)), start)
