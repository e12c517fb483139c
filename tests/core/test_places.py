import pytest

from convcheck.core.places import parse_place


@pytest.mark.parametrize(
    ("place", "inside", "outside"),
    [
        ("head", ["head", "head.weight"], ["header", "lm.head", ""]),
        ("blocks.1", ["blocks.1.norm"], ["blocks.10", "blocks"]),
        ("*.wo", ["encoder.0.wo", "a.wo.bias"], ["wo", "a.word"]),
        ("a[0]+", ["a[0]+"], ["a0"]),
        ("*", ["head", ""], []),
        ("train.py:3", ["train.py:3", "/code/train.py:3"], ["train.py:30", "pretrain.py:3", "head", ""]),
        ("./timm/rope.py:3-5", ["/site-packages/timm/rope.py:5"], ["timm/rope.py:6", "rope.py:4"]),
    ],
)
def test_what_a_place_contains(place, inside, outside):
    assert [x for x in inside + outside if parse_place(place).contains(x)] == inside


@pytest.mark.parametrize("text", ["", "train.py", "train.py:", ":3", "a.py:0", "a.py:5-3", "a.py:x", "a\nb"])
def test_text_that_is_no_place_is_refused(text):
    with pytest.raises(ValueError, match=r"FILE:LINE|count from 1"):
        parse_place(text)
