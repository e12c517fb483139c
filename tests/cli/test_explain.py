import pytest

pytestmark = pytest.mark.slow


def smallest_set(done):
    return [line.strip() for line in done.stdout.partition("still fails:\n")[2].splitlines()]


def test_the_harmless_options_of_a_built_in_case_are_dropped(cli, smoke_suite):
    options = {"precision": "fp16", "level": "O2", "loss_scale": "2**-10", "channels_last": True}
    done = cli("explain", smoke_suite({"name": "bad", **options}, {"name": "good"}), "-k", "bad")
    assert smallest_set(done) == ["loss_scale: 0.0009765625", "precision: fp16"], done.stdout


def test_the_harmless_flags_of_a_command_are_dropped(cli, project):
    project({"bad": {"command": "python mlp.py parts=2 fp16 scale=0.001953125 fused", "precision": "fp16"}})
    assert smallest_set(cli("explain", "mlp.yaml")) == ["fp16", "scale=0.001953125"]
