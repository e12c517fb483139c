"""The built-in trainer, as the observer sees it."""

import itertools
import math

import pytest
from PIL import Image

from convcheck.judge.checks.reproducibility import first_difference
from convcheck.runner.run_errors import find_run_error

SMALL = {"image_size": 8, "batch_size": 16, "eval_samples": 16}


def trace_of(run):
    assert find_run_error(run) is None
    return run.ranks[0]


@pytest.mark.parametrize(
    ("level", "conv", "norm", "master", "scale"),
    [
        ("O1", "float32", "float32", False, 2.0**16),
        ("O2", "float16", "float32", True, 2.0**16),
        ("O3", "float16", "float16", False, None),
    ],
)
def test_levels_are_apexs(lab, level, conv, norm, master, scale):
    trace = trace_of(lab.train(SMALL, precision="fp16", level=level))
    weights, gain = (trace.tensors[name][1] for name in ("features.0.weight", "features.1.weight"))
    assert (weights.dtype, gain.dtype, weights.master, gain.master) == (conv, norm, master, False)
    assert trace.steps[0].scale == scale


def test_a_dynamic_scale_overflows_skips_backs_off_and_grows(lab):
    steps = trace_of(lab.train(SMALL, 12, precision="fp16", initial_scale=2**21, growth_interval=3)).steps
    moves = {(x.skipped, after.scale / x.scale) for x, after in itertools.pairwise(steps)}
    assert moves == {(True, 0.5), (False, 1.0), (False, 2.0)}


def test_a_static_scale_never_skips(lab):
    (step,) = lab.train(SMALL, precision="fp16", loss_scale=2**30).ranks[0].steps
    assert not step.skipped
    assert not all(map(math.isfinite, step.updates.values()))


def test_warm_up_and_decay(lab):
    trace = trace_of(lab.train({**SMALL, "lr": 0.4, "warmup_steps": 2, "decay": "linear"}, 6))
    assert [step.groups[0]["lr"] for step in trace.steps] == pytest.approx([0.2, 0.4, 0.4, 0.3, 0.2, 0.1])


def test_micro_batches_and_ranks_weigh_padded_sentences_as_one_batch_does(lab):
    whole = trace_of(lab.train({"model": "transformer", "batch_size": 16})).steps[-1]
    split = trace_of(lab.train({"model": "transformer", "batch_size": 16, "micro_batch": 4}, ranks=2)).steps[-1]
    assert split.backwards == 2
    assert split.gradients == pytest.approx(whole.gradients, rel=1e-3)


def test_native_kernels_on_request(lab):
    ours, native = (lab.train(SMALL, precision="bf16", half_kernels=x) for x in ("accumulate-fp32", "native"))
    assert trace_of(native).steps[0].loss == pytest.approx(trace_of(ours).steps[0].loss, rel=0.02)
    assert (ours.job.run_plan.numerics.native_half, native.job.run_plan.numerics.native_half) == (False, True)


@pytest.mark.parametrize("forget", [None, "scaler", "master_weights", "optimizer", "scheduler", "data_position"])
def test_a_resume_is_exact_only_with_all_its_state(lab, forget):
    recipe, options = {**SMALL, "optimizer": "adam", "decay": "cosine"}, {"precision": "fp16", "level": "O2"}
    unbroken = lab.train(recipe, 8, **options, growth_interval=3)
    resumed = lab.train(recipe, 8, **options, growth_interval=3, resume_at=4, plant={"forget": forget})
    assert trace_of(resumed).resumed_after == [4]
    assert (first_difference(resumed.ranks, unbroken.ranks) is None) == (forget is None)


def test_a_torchvision_classifier_on_generated_data(lab):
    trace = trace_of(
        lab.train({**SMALL, "model": "squeezenet1_1", "data": "generated", "classes": 7, "image_size": 32})
    )
    assert trace.tensors["classifier.1.weight"][1].shape[0] == 7


def test_an_image_folder(lab, tmp_path):
    for shade in range(30):
        (tmp_path / str(shade % 3)).mkdir(exist_ok=True)
        Image.new("RGB", (20, 14), (shade * 8, 0, 0)).save(tmp_path / str(shade % 3) / f"{shade}.png")
    trace = trace_of(lab.train({**SMALL, "folder": str(tmp_path)}))
    assert trace.tensors["head.bias"][1].shape == [3]
    assert list(trace.metrics["held_out_loss"]) == [3]


def test_the_users_own_model_and_data(lab):
    (lab.programs / "own.py").write_text(
        "import torch\n"
        "def model(width): return torch.nn.Linear(width, 1)\n"
        "def data(): x = torch.randn(64, 5); return torch.utils.data.TensorDataset(x, x.sum(1))\n"
    )
    trace = trace_of(
        lab.train({"model": "own:model", "model_args": {"width": 5}, "data": "own:data", "loss": "mse"}, 9)
    )
    assert trace.steps[-1].loss < trace.steps[0].loss / 2


@pytest.mark.parametrize(
    ("recipe", "case", "phrase"),
    [
        ({"model": "resnet5"}, {}, "Did you mean `resnet50`"),
        ({"model": "absent:make"}, {}, "cannot be imported"),
        ({"model_args": {"widht": 3}}, {}, "cannot be built"),
        ({"folder": "absent"}, {}, "is not a folder"),
        ({}, {"compile": "inducter"}, "Did you mean `inductor`"),
        ({}, {"plant": {"freeze": "absent"}}, "no trained tensor is called"),
    ],
)
def test_a_mistake_in_the_recipe_is_named_without_a_traceback(lab, recipe, case, phrase):
    reason = find_run_error(lab.train(recipe, **case))
    assert phrase in reason
    assert "Traceback" not in reason


def test_an_operator_that_xla_cannot_lower_is_named(lab):
    (lab.programs / "pooled.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(48, 10))\n"
    )
    assert "No XLA lowering for aten.avg_pool2d" in find_run_error(
        lab.train({**SMALL, "model": "pooled:make"}, compile="xla")
    )
