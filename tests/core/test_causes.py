import re

from convcheck.core.causes import CAUSES, INTENDABLE, Cause, rank, traits


def test_every_cause_has_its_row_in_the_manual_in_order_of_rank(repository):
    table = (repository / "docs" / "causes.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| `([a-z-]+)` \|", table, re.MULTILINE)
    assert rows == list(CAUSES)
    assert [rank(name) for name in rows] == list(range(len(rows)))


def test_a_programs_own_cause_leads_and_has_no_traits():
    assert (rank("my-refusal"), traits("my-refusal")) == (0, Cause("my-refusal"))


def test_what_a_suite_can_declare():
    declared = {"parameters", "starting-weights", "data", "mode", "schedule", "settings", "clipping", "buffers"}
    of_flaws = {"repeated-epochs", "duplicate-noise", "uncleared-gradients", "double-softmax"}
    of_arithmetic = {"lost-updates", "precision-loss", "gradient-direction", "update-direction"}
    assert set(INTENDABLE) == declared | of_flaws | of_arithmetic


def test_only_what_can_be_intended_can_cost_the_bands():
    costly = {name for name in CAUSES if traits(name).costs_bands}
    assert costly == {"starting-weights", "data", "mode"} <= set(INTENDABLE)


def test_whatever_rests_on_bands_or_on_a_start_may_be_chance():
    doubtful = [cause for cause in map(traits, CAUSES) if cause.from_bands or cause.other_start]
    assert {cause.may_be_chance for cause in doubtful} == {True}
