import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.suite.model import file_name

RECIPE = "steps: 20\nrecipe: {lr: 0.0001, folder: data}\ncases: [{name: a}]\n"
COMMAND = "steps: 20\nenv: {A: 1}\nreference: {command: python train.py --lr 1}\ncases: [{name: a, command: b}]\n"


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (RECIPE, "0.0001", "'1e-4'"),
        (RECIPE, "data}", "./data/, data: Folder, model: ConvNet, micro_batch: 2**5, momentum: .9}"),
        (RECIPE, "name: a", "name: b, precision: fp16, recipe: {lr: 1}, env: {A: 1}"),
        (RECIPE, "steps: 20", "# note\nname: other\ntimeout: 5\ncwd: ./\nx-n: &n 20\nsteps: *n"),
        (COMMAND, "python train.py --lr 1", "[python, train.py, --lr, 1]"),
        (COMMAND, "train.py --lr 1", "'train.py'   --lr 1, force_fp32: no, cwd: ., timeout: 1"),
        (COMMAND, "env: {A: 1}\nreference: {", "reference: {env: {A: '1'}, "),
        (COMMAND, "command: b", "command: c"),
    ],
)
def test_a_harmless_rewrite_keeps_the_definition(loaded, text, old, new):
    assert old in text
    assert loaded(text.replace(old, new)).definition() == loaded(text).definition()


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (RECIPE, "20", "21"),
        (RECIPE, "0.0001", "0.0002"),
        (RECIPE, "data}", "data, model_args: {width: 8}}"),
        (RECIPE, "steps", "env: {A: 1}\nsteps"),
        (RECIPE, "steps", "cwd: elsewhere\nsteps"),
        (COMMAND, "--lr 1", "--lr 2"),
        (COMMAND, "--lr 1", "--lr 1, force_fp32: true"),
        (COMMAND, "--lr 1", "--lr 1, cwd: src"),
        (COMMAND, "A: 1", "A: 2"),
    ],
)
def test_a_change_of_the_reference_changes_the_definition(loaded, text, old, new):
    assert loaded(text.replace(old, new)).definition() != loaded(text).definition()


def spellings(power):
    return st.sampled_from([2.0**power, f"2**{power}", f"2^{power}", f"{2.0**power:.15e}", f" {2.0**power} "])


@settings(max_examples=30)
@given(st.fixed_dictionaries({"lr": spellings(-10), "batch_size": spellings(6)}), st.booleans(), st.booleans())
def test_spelling_order_and_encoding_keep_the_definition(loaded, recipe, sort, wide):
    clean = loaded("steps: 5\nrecipe: {lr: 0.0009765625, batch_size: 64}\ncases: [{name: a}]").definition()
    text = json.dumps({"steps": "5", "recipe": recipe, "cases": [{"name": "a"}]}, sort_keys=sort)
    assert json.dumps(loaded(text.encode("utf-16" if wide else "utf-8-sig")).definition()) == json.dumps(clean)


def test_a_secret_is_not_kept_even_as_a_hash(loaded):
    first, second = (loaded(COMMAND.replace("A: 1", f"HF_TOKEN: {x}")).definition() for x in ("hunter2", "other"))
    assert first == second
    assert "hunter2" not in json.dumps(first)


def test_the_baseline_is_relative_to_the_suite(loaded):
    suite = loaded(RECIPE + "baseline: ../b/x.json\n")
    assert suite.baseline_path == suite.folder.parent / "b" / "x.json"


@pytest.mark.parametrize("name", ["../../up", "/root", "..", "~", "a\\b", "a\0b", "\U00020000" * 200], ids=range(7))
def test_a_name_cannot_lead_the_baseline_out_of_its_folder(loaded, name):
    suite = loaded(f"{RECIPE}name: {json.dumps(name)}\n")
    assert suite.baseline_path.parent == suite.folder / "baselines"
    assert len(suite.baseline_path.name.encode()) <= 255


names = st.text("a./ +:éß模\u0301\U00020000", max_size=80) | st.text("./\\aA -\0", max_size=4)


@settings(max_examples=200)
@given(names, names)
def test_a_file_name_is_one_plain_part_of_a_path_and_distinct(name, other):
    part = file_name(name)
    assert Path("out", part).parts == ("out", part)
    assert not part.startswith((".", "-"))
    assert not set(part) & set("/\\\0+")
    assert (part.lower() == file_name(other).lower()) == (name == other)
