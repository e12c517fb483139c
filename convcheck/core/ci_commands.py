"""Keeps a CI server that reads convcheck's output from obeying commands that a checked program printed."""

import re

# GitHub obeys a line that starts with `::`, and `##[` anywhere in one. Azure and TeamCity have `##vso[` and
# `##teamcity[`. Jenkins and GitLab attach the file that a JUnit report names after `[[ATTACHMENT|`.
_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|##(?=(?:vso|teamcity)?\[)|\[(?=\[ATTACHMENT\|)", re.MULTILINE)


def escape_ci_commands(text: str) -> str:
    """Break up each CI command in the text with a space."""
    return _COMMAND.sub(r"\g<0> ", text)
