"""Reads the code blocks of the manual. docs/architecture.md explains how a page marks them."""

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
