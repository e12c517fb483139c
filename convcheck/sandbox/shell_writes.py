"""What a child's command line shows that it will change, for machines where its calls cannot be seen."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from convcheck.sandbox.actions import Action

_SHELLS = ("sh", "bash", "dash", "zsh")
_REDIRECTIONS = (">", ">>", ">|", "&>", "&>>", "<>")
_OPERANDS: dict[str, Action] = {"rm": "unlink", "mv": "unlink", "tee": "write"}


def changed_by(words: list[str]) -> Iterator[tuple[Action, str]]:
    """Only what is sure to be changed, since to make a file private is to copy it, and it may be a data set."""
    program = os.path.basename(words[0]) if words else ""
    if program in _SHELLS and "-c" in words[:-1]:
        yield from _by_script(words[words.index("-c") + 1])
    elif program in _OPERANDS:
        yield from ((_OPERANDS[program], word) for word in words[1:] if not word.startswith("-"))


def _by_script(script: str) -> Iterator[tuple[Action, str]]:
    lexer = shlex.shlex(script.replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = iter([*lexer, ";"])
    except ValueError:  # such as a lone quote in a here-document
        return
    command: list[str] = []
    for token in tokens:
        if token in _REDIRECTIONS:
            yield "write", next(tokens)  # not "truncate": the shell may never come to it
        elif token.strip(";&|()"):
            command.append(token)
        elif command[:1] == ["cd"]:
            return  # later paths start elsewhere
        else:
            yield from changed_by(command)
            command = []
