"""The manual agrees with the code, and its links work. tests/cli/test_manual_commands.py runs its commands."""

import re

import pytest
from manual_pages import PAGES, REPOSITORY, read_blocks, read_text, read_tokens

import convcheck
from convcheck.core.causes import CAUSES
from convcheck.core.errors import Exit
from convcheck.logs import verdict
from convcheck.suite import document, schema
from convcheck.suite.load import load
from docs import generate

SUITES_PAGE = "docs/reference/suites.md"


def first_cells(page, heading):
    section = read_text(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE)


def anchors(page):
    """Return the names that GitHub gives to the page's headings."""
    tokens = read_tokens(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = (REPOSITORY / page).parent / path if path else REPOSITORY / page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files_and_headings(page):
    inline = [child for token in read_tokens(page) for child in token.children or ()]
    links = [x.attrs.get("href") or x.attrs["src"] for x in inline if x.type in ("link_open", "image")]
    assert [x for x in links if not x.startswith("https://") and is_broken(x, page)] == []


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in read_text("README.md")] == []


def test_pages_that_the_code_names_exist():
    patterns = ("convcheck/**/*.py", "benchmarks/**/*.py", "tests/**/*.py", ".github/**/*.yml", "suites/**/*.yaml")
    texts = [read_text(path) for pattern in patterns for path in REPOSITORY.glob(pattern)]
    assert {page for text in texts for page in re.findall(r"\bdocs/[\w/-]+\.md", text)} <= set(PAGES)


def test_the_readmes_figures_are_those_of_the_page_that_gives_their_method():
    figures = set(re.findall(r"\d+ of \d+", read_text("README.md")))
    assert figures and figures <= set(re.findall(r"\d+ of \d+", read_text("docs/figures.md")))


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_the_generated_reference_is_current(page):
    assert read_text(page) == generate.regenerate(read_text(page)), "Run `python docs/generate.py`."


def test_every_suite_key_is_described():
    sections = (schema.SuiteFile, schema.Reference, schema.Case, schema.Recipe, schema.Plant)
    assert [key for x in sections for key, field in x.model_fields.items() if not field.description] == ["matrix"]


def test_every_suite_key_is_on_the_page():
    sections = (schema.SuiteFile, schema.Reference, schema.Case, schema.Recipe, schema.Plant)
    assert {key for x in sections for key in x.model_fields} <= set(re.findall(r"`(\w+)[`:]", read_text(SUITES_PAGE)))


def test_every_public_name_is_in_the_reference():
    text = read_text("docs/reference/reports.md") + read_text("docs/reference/programs.md")
    assert set(convcheck.__all__) <= set(re.findall(r"(?:`convcheck\.|`|convcheck\.)(\w+)[`(]", text))


def test_every_cause_has_its_row_in_order_of_rank():
    assert first_cells("docs/reference/causes.md", "The causes") == list(CAUSES)


def test_every_cause_of_a_log_has_its_row():
    assert set(first_cells("docs/reference/logs.md", "Rules that need no reference")) >= set(verdict._ORDER)


def test_every_exit_code_has_its_row():
    assert sorted(map(int, first_cells("docs/reference/reports.md", "Exit codes"))) == list(Exit)


def test_the_stated_limits_of_a_suite_are_the_real_ones():
    limits = {"KiB": document.MAX_BYTES // 1024, "levels": document.MAX_DEPTH, "cases": schema.MAX_CASES}
    limits |= {"keys": document.MAX_WRITTEN, "values": document.MAX_VALUES, "steps": schema.MAX_STEPS}
    assert [unit for unit, limit in limits.items() if f"{limit:,} {unit}" not in read_text(SUITES_PAGE)] == []


@pytest.mark.parametrize("text", [x.text for page in PAGES for x in read_blocks(page) if "\ncases:" in x.text])
def test_an_example_suite_loads(text, tmp_path):
    (tmp_path / "suite.yaml").write_text(text)
    assert load(tmp_path / "suite.yaml").cases
