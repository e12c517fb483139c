import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcheck.suite.differences import find_differences, undo_differences
from convcheck.suite.schema import Case


@pytest.fixture(scope="module")
def pair(loaded):
    suite = loaded(
        "steps: 10\nrecipe: {micro_batch: 16}\nenv: {A: 1}\ncases:\n"
        "- {name: a, precision: fp16, level: O2, loss_scale: 128, compile: xla, resume_at: 3, recipe: {lr: 0.5},\n"
        "   order: device half optimizer precision compile, plant: {forget: optimizer}, env: {A: 2, B: 1}, cwd: src}"
    )
    return suite.cases[0], suite.reference


def test_each_difference_is_listed_with_the_slow_ones_first(pair):
    assert [x.label for x in find_differences(*pair)] == [
        "compile: xla",
        "resume_at: 3",
        "order: device, half, optimizer, precision, compile",
        "loss_scale: 128",
        "level: O2",
        "precision: fp16",
        "lr: 0.5",
        "env: A",
        "env: B",
        "cwd: src",
    ]


def test_with_every_difference_undone_a_case_is_its_reference(pair):
    assert undo_differences(*pair, find_differences(*pair)).model_dump(exclude={"name"}) == pair[1].model_dump(
        exclude={"name"}
    )


def test_what_depends_on_an_option_is_undone_with_it(pair):
    case = undo_differences(
        *pair, [x for x in find_differences(*pair) if x.key in ("compile", "precision", "resume_at")]
    )
    assert (case.order, case.level, case.plant.forget) == (["device", "optimizer", "precision"], None, None)


def test_a_command_differs_by_its_launcher_and_by_each_flag():
    reference = Case(name="r", command="python train.py --lr 0.1 --fp32 seed=1")
    case = Case(name="c", command="torchrun --nproc-per-node 2 train.py --amp --lr 0.2 seed=1")
    found = find_differences(case, reference)
    assert [x.label for x in found] == ["torchrun --nproc-per-node 2", "--amp", "--lr 0.2", "leaving out --fp32"]
    assert " ".join(undo_differences(case, reference, found[::2]).command) == "python train.py --amp --lr 0.1 seed=1"


flags = st.lists(st.sampled_from(["--amp", "--lr 1", "--lr 2", "--lr=-3", "a.b=1", "-v", "data"]), max_size=4)
commands = st.builds(
    lambda start, rest: " ".join([start, *rest]), st.sampled_from(["python a.py", "torchrun -m b", "./train"]), flags
)


@given(commands, commands)
def test_differences_lead_from_any_command_to_the_words_of_any_other(ours, theirs):
    case, reference = Case(name="c", command=ours), Case(name="r", command=theirs)
    assert undo_differences(case, reference, []).command == case.command
    assert sorted(undo_differences(case, reference, find_differences(case, reference)).command) == sorted(
        reference.command
    )
