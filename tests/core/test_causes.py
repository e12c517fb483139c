from convcheck.core.causes import Cause, rank, traits


def test_a_programs_own_cause_leads_and_has_no_traits():
    assert (rank("my-refusal"), traits("my-refusal")) == (0, Cause("my-refusal"))
