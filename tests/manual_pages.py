"""Reads the code blocks of the manual.

A slow test (cli/test_manual_commands.py) follows each page in a temporary copy of the examples and suites. It runs
every `sh` block, and looks for each line of a `text` block in the output before it. Numbers may differ there, and `...`
matches any text. A block that starts with `# content of FILE` is written to that file.

An HTML comment directly above an `sh` block changes how it is tested. `exits with 1` gives the exit code of its last
command. With one of the marks in `NOT_RUN`, its commands are only parsed.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

REPOSITORY = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(str(x.relative_to(REPOSITORY)) for x in REPOSITORY.glob("docs/**/*.md"))]
RUN_BY_CI = "run by .ci/run"
NOT_RUN = ("needs a GPU", "needs a cluster", "long benchmark", RUN_BY_CI)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    mark: str
    """The text of the HTML comment just above the block."""

    @property
    def commands(self):
        return self.text.replace("\\\n", "").splitlines() if self.language == "sh" else []

    @property
    def exit_code(self):
        """The exit code of the block's last command. Any other mark raises, so that a misspelt one is noticed."""
        return int(self.mark.removeprefix("exits with ") or 0)

    @property
    def file_name(self):
        found = re.match(r"# content of (\S+)", self.text)
        return found and found[1]


def read_text(page):
    return (REPOSITORY / page).read_text(encoding="utf-8")


def read_tokens(page):
    return MarkdownIt().enable("table").parse(read_text(page))


def read_blocks(page):
    blocks, mark = [], ""
    for token in read_tokens(page):
        if token.type == "fence":
            blocks.append(Block(token.info, token.content, mark))
        mark = token.content.strip("<!-> \n") if token.type == "html_block" else ""
    return blocks
