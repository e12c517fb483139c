import json

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML
from typer.testing import CliRunner

from convcheck.cli.app import app
from convcheck.suite.schema import json_schema
from convcheck.suite.selection import bundled_folder, bundled_names

HEAD = "steps: 10\nrecipe: {}\n"


@pytest.fixture(scope="module")
def errors():
    validator = Draft202012Validator(json_schema())
    return lambda text: [error.message for error in validator.iter_errors(YAML(typ="safe", pure=True).load(text))]


def test_the_command_prints_a_valid_schema():
    printed = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft202012Validator.check_schema(printed)
    assert printed == json_schema()


@pytest.mark.parametrize("name", bundled_names())
def test_it_accepts_the_bundled_suites(errors, name):
    assert errors((bundled_folder() / f"{name}.yaml").read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    "text",
    [
        "steps: '10'\nrecipe:\ncases: [{name: 1, precision: FP16, level: o2, initial_scale: 2**16, repeat: yes}]",
        "steps: 1e1\nrecipe: {lr: 1e-4, optimizer: AdamW, loss: MSE, decay: false, betas: '0.8, 0.9', seed: }\n"
        "cases: [{name: 模型 1, precision: float16, loss_scale: false, compile: true, plant: , env: }]",
        "x-a: &a {precision: half}\n$schema: s.json\nneeds_gpu: 0\n" + HEAD + "cases: [{<<: *a, name: a}]",
        HEAD + "cases: [{name: a, order: 'device, optimizer', intended: data, recipe: {clip_norm: none}, matrix: }]",
        HEAD + "cases:\nmatrix: {precision: [fp16, bf16], level: O2, exclude: [{precision: bf16}]}",
        "steps: 5\ntimeout: 2 min\nenv: {A: 1, B: true}\nreference: {command: [python, a.py, 1]}\n"
        "cases: [{matrix: {command: [python a.py, [python, b.py]]}}]",
    ],
    ids=range(6),
)
def test_it_accepts_what_the_reader_accepts(errors, loaded, text):
    assert loaded(text).cases
    assert errors(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "steps: 5\nKEY",
        "steps: 5\nrecipe: {KEY}",
        "steps: 5\nreference: {command: a, KEY}",
        "steps: 5\nmatrix: {KEY}",
        "steps: 5\ncases: [{name: a, KEY}]",
        "steps: 5\ncases: [{name: a, plant: {KEY}}]",
        "steps: 5\ncases: [{name: a, recipe: {KEY}}]",
        "steps: 5\ncases: [{matrix: {KEY}}]",
    ],
)
def test_it_rejects_an_unknown_key_in_every_section(errors, text):
    assert errors(text.replace("KEY", "")) == []
    assert errors(text.replace("KEY", "zebra: 1"))
