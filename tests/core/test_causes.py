import re

from convcheck.core.causes import CAUSES, Cause, rank, traits


def test_every_cause_has_its_row_in_the_manual_in_order_of_rank(repository):
    table = (repository / "docs" / "causes.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| `([a-z-]+)` \|", table, re.MULTILINE)
    assert rows == list(CAUSES)


def test_a_programs_own_cause_leads_and_has_no_traits():
    assert (rank("my-refusal"), traits("my-refusal")) == (0, Cause("my-refusal"))
