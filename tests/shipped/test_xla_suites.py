"""Compiling is slow, so only the transformer is compiled here. rn50_short has a ResNet under XLA."""

import json
import re

import pytest

from convcheck.suite.selection import load_suites

pytestmark = pytest.mark.slow


def test_the_transformer_passes_against_its_committed_baseline(passing_cases):
    chosen = ["fp32_ranks1", "fp16_dynamic_ranks2"]
    # The shadow step runs in eager mode, so it would show nothing about XLA.
    cases = passing_cases("xla/transformer", shadowed=[], k=" or ".join(chosen))
    assert [x.name for x in cases] == chosen
    assert all(re.search(r"XLA compiled [1-9]\d* graphs for cpu", " ".join(x.notes)) for x in cases)


def test_the_resnets_committed_baseline_holds_in_eager_mode(passing_cases, tmp_path_factory):
    (suite,) = load_suites(["xla/resnet"])
    keys = {"steps": suite.steps, "recipe": suite.definition()["recipe"], "baseline": str(suite.baseline_path)}
    eager = tmp_path_factory.mktemp("eager") / "resnet.yaml"
    eager.write_text(json.dumps(keys | {"cases": [{"name": "bf16", "precision": "bf16"}]}))
    (case,) = passing_cases(eager, shadowed=[])
    assert case.band_used > 0
