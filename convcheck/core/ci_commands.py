"""Keeps a program's words from being obeyed by a CI server that reads convcheck's output."""

import re

# GitHub obeys a line that starts with `::`, and `##[` anywhere in one. Azure and TeamCity have `##vso[` and
# `##teamcity[`. Jenkins and GitLab attach the file that a JUnit report names after `[[ATTACHMENT|`.
_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|##(?=(?:vso|teamcity)?\[)|\[(?=\[ATTACHMENT\|)", re.MULTILINE)


def defused(text: str) -> str:
    return _COMMAND.sub(r"\g<0> ", text)
