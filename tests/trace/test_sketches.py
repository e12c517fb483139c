import pytest

from convcheck.trace.sketches import InputKey


@pytest.mark.parametrize(
    ("stored", "key"),
    [
        ("float[3, 8]", InputKey(is_float=True, shape=(3, 8))),
        ("int[]", InputKey(is_float=False, shape=())),
        ("int[16]#2", InputKey(is_float=False, shape=(16,), index=1)),
    ],
)
def test_an_input_key_keeps_the_form_that_baselines_store(stored, key):
    assert (InputKey.parse(stored), str(key)) == (key, stored)
