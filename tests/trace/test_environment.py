import pytest

from convcheck.trace.environment import Change, changes


def test_a_change_has_both_values():
    assert changes({"torch": "2.11", "cpu": "AVX2"}, {"torch": "2.12", "cpu": "AVX2"}) == [
        Change("torch", "2.11", "2.12")
    ]


def test_what_only_one_side_names_is_no_change():
    assert changes({"jax": "0.10"}, {"triton": "3.5"}) == []


@pytest.mark.parametrize("name", ["recorded", "commit", "convcheck"])
def test_a_baselines_provenance_is_no_environment(name):
    assert changes({name: "then"}, {name: "now"}) == []


@pytest.mark.parametrize(
    ("name", "affects"),
    [
        ("torch", True),
        ("numpy", True),
        ("device", True),
        ("gpu", True),
        ("cpu", False),
        ("threads", False),
        ("cudnn", False),
    ],
)
def test_only_some_changes_can_alter_random_draws(name, affects):
    assert Change(name, "then", "now").affects_draws == affects


def test_another_attention_kernel_is_no_change_of_environment():
    assert changes({"attention": "memory-efficient"}, {"attention": "flash"}) == []
