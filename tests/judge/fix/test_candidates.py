import pytest

from convcheck.core.places import parse_place
from convcheck.judge.fix.candidates import find_block, join_adjacent, list_candidates, name_group
from convcheck.trace.search import Survey

SOURCE = """\
def ssim(a, b):
    spread = (a * a).mean() - a.mean() ** 2
    return (
        a * b / spread
    )

def loss_of(x):
    restored = model(x)
    return 1 - ssim(restored, x)
"""
BLOCKS = [f"blocks.{at}{part}" for at in range(100) for part in ("", ".norm", ".mlp", ".mlp.0", ".mlp.2")]
SURVEY = Survey(
    modules=["Net", *BLOCKS, "head"],
    models=["Net"],
    own_modules=["Net", "head"],
    model_calls=["train.py:8"],
    is_transformers=False,
)


def candidates(*suspects, source=SOURCE):
    return list_candidates(list(suspects), SURVEY, lambda file: source.splitlines(True) if file == "train.py" else [])


def test_a_blamed_layer_comes_first_and_then_its_kind_in_all_blocks():
    narrow, wide = candidates(("blocks.7.mlp.2", "train.py:8"))
    assert narrow[:5] == ["blocks.7.mlp.2", "blocks.*.mlp.2", "blocks.*.norm", "blocks.*.mlp.0", "head"]
    assert wide == ["blocks.*.mlp", "blocks", "Net", "train.py:8-9"]


def test_a_blamed_line_becomes_its_statement_and_its_function_is_searched_too():
    narrow, wide = candidates((None, "train.py:4"))
    assert [x for x in narrow if ":" in x] == ["train.py:3-5", "train.py:2", "train.py:9"]
    assert (narrow[0], wide[0]) == ("train.py:3-5", "train.py:2-5")


def test_the_line_of_the_programs_own_layer_is_preferred_since_it_covers_every_instance():
    assert candidates(("head", "train.py:2"))[0][0] == "train.py:2"


def test_a_line_that_calls_the_model_is_not_narrow_although_it_is_blamed():
    assert "train.py:8" not in candidates((None, "train.py:8"))[0]


def test_a_line_whose_file_cannot_be_parsed_stays_a_candidate():
    assert candidates((None, "train.py:4"), (None, None), source="def (")[0][0] == "train.py:4"


BRANCHES = """\
def forward(x):
    x = x + 1
    if x.any(): x = x.half()
    elif x.all(): x = x * 2
    else: x = x.sin()
    if x.sum() > 0:
        x = (
            x.half()
        )
    try:
        x = x.exp()
    except ValueError:
        x = x.log()
y = forward(0)
"""


@pytest.mark.parametrize(
    ("place", "block"),
    [(2, 2), (3, "3-5"), (4, "3-5"), (5, "3-5"), ("2-3", "2-5"), (6, "6-9"), (8, "7-9"), (13, 13), (14, 14)],
)
def test_an_edit_covers_whole_statements_so_that_it_is_valid_python(place, block):
    found = find_block(parse_place(f"a.py:{place}"), lambda file: BRANCHES.splitlines(True))
    assert found.text == f"a.py:{block}"


def test_consecutive_lines_become_one_place():
    groups = join_adjacent(["a.py:3-5", "head", "a.py:2", "a.py:7", "b.py:8"])
    assert list(map(name_group, groups)) == ["head", "a.py:2-5", "a.py:7", "b.py:8"]
