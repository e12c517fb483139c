import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcheck.baseline import store
from convcheck.baseline.bands import bands_of
from convcheck.core.errors import BaselineError
from convcheck.suite.selection import bundled_names, load_suites
from convcheck.trace.reader import read_run
from convcheck.trace.signals import signals_of

FORMAT_1 = Path(__file__).parent / "format1"
TEXT = (FORMAT_1 / "baseline.json").read_text()


def test_format_1_opens_whole():
    """These files stand for those that users have stored. They are never recorded again."""
    baseline = store.loads(TEXT)
    assert store.dumps(baseline).splitlines()[2:-2] == TEXT.splitlines()[2:-2]  # all but the format and the checksum
    traced = signals_of(read_run(FORMAT_1), baseline.steps)
    assert traced.keys() == baseline.signals.keys()
    assert traced["loss"] == pytest.approx(baseline.signals["loss"], rel=1e-5)


@pytest.mark.parametrize("name", [name for name in bundled_names() if not name.startswith("gpu/")])
def test_each_bundled_suite_has_a_current_baseline_under_1_mb(name):
    (suite,) = load_suites([name])
    assert {"torch", "device", "commit", "recorded"} <= store.load_for(suite).provenance.keys()
    assert suite.baseline_path.stat().st_size < 10**6


def reopened(definition):
    return store.loads(store.dumps(replace(store.loads(TEXT), definition=definition))).definition


def test_an_older_baselines_hash_of_a_secret_is_dropped_and_equals_any_value():
    def definition(value, script="t.py"):
        return {"env": {"KEYPOINTS": value}, "command": ["sh", "-c", f"KEYPOINTS={value} {script} --token {value}"]}

    stored = reopened(definition("sha256:473fc524"))
    assert "sha256" not in str(stored)
    assert store.differences(stored, definition("coco")) == []
    assert len(store.differences(stored, definition("coco", "u.py"))) == 1


def test_a_recipe_key_that_a_stored_definition_lacks_has_its_default():
    definition = load_suites(["smoke"])[0].definition()
    older = definition | {"recipe": {key: x for key, x in definition["recipe"].items() if key != "eps"}}
    assert older != reopened(older) == definition


def test_other_line_ends_and_layouts_do_no_harm():
    for text in (TEXT.replace("\n", "\r\n"), json.dumps(json.loads(TEXT), indent=4, sort_keys=True)):
        assert store.loads(text).signals["loss"].tolist() == store.loads(TEXT).signals["loss"].tolist()


@given(st.integers(0, len(TEXT) - 3))
def test_a_cut_file_is_damaged(length):
    with pytest.raises(ValueError, match="damaged"):
        store.loads(TEXT[:length])


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (TEXT.replace('"twins": 8', '"twins": 9'), "checksum"),
        (TEXT.replace('"format": 1', '"format": 99'), "Upgrade convcheck"),
        (f"<<<<<<< HEAD\n{TEXT}", "merge conflict"),
        ("[]", "may not be a baseline"),
        ("[" * 10**5, "not JSON"),
        ("\x80\x04cos\nsystem\n", "not JSON"),
    ],
    ids=["edited", "newer", "conflict", "list", "deep", "pickle"],
)
def test_a_damaged_file_says_how(tmp_path, content, why):
    (tmp_path / "b.json").write_text(content)
    with pytest.raises(BaselineError, match=why):
        store.read(tmp_path / "b.json")


@pytest.mark.parametrize("part", ["signals", "offsets", "deviations", "reference"])
def test_a_checksum_does_not_vouch_for_a_missing_part(part):
    content = {key: value for key, value in json.loads(TEXT).items() if key != "checksum"} | {part: {}}
    with pytest.raises(ValueError, match="damaged"):
        store.loads(json.dumps(content | {"checksum": store.fingerprint(content)}))


def test_a_baseline_without_a_formats_twins_opens_and_judges_the_others():
    whole = store.loads(TEXT)
    baseline = store.loads(store.dumps(replace(whole, spreads={"fp16": whole.spreads["fp16"]})))
    assert bands_of(baseline, "fp16").keys() == bands_of(whole, "fp16").keys()
    assert (baseline.has_bands("bf16"), bands_of(baseline, "bf16")) == (False, {})
