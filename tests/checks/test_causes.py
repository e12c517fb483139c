"""Each fault gets its cause first, with its step, its place and the evidence."""

import re

import pytest

from convcheck.causes import CAUSES

FAULTS = [
    # words, cause, step, where, part of the message
    ("fp16 autocast_off", "precision-not-applied", 1, None, "ran as 100% fp32"),
    ("compile=eager compiled_unused", "compile-not-applied", 1, None, "no graph was compiled"),
    ("fp16 scale=0.001953125", "gradient-underflow", 1, "", "are safe here"),
    ("fp16 scale=0.001953125 checkpoint=reentrant", "gradient-underflow", 1, "", "are safe here"),
    ("fp16 scale=0.001953125 compile=aot_eager", "gradient-underflow", 1, "", "are safe here"),
    ("fp16 unscale_twice", "gradient-scale", 1, "", "one over the loss scale, 1024"),
    ("bf16 parts=4 summed", "gradient-scale", 1, "", "the number of micro-batches, 4"),
    ("fp16 clip_scaled", "clip-before-unscale", 1, None, "1024 times too large"),
    ("fp16 clip=0.1", "clipping", 1, None, "at a 2-norm of 0.1"),
    ("fp16 flat", "stale-scheduler", 2, "first.weight", "never changes again"),
    ("fp16 lr=0.0101", "schedule", 1, "first.weight", "is 0.0101, and 0.01 in the reference"),
    ("fp16 decay=0", "settings", 1, "first.weight", "weight_decay is 0"),
    ("fp16 reloaded", "stale-optimizer", 1, "first.weight", "never updated"),
    ("fp16 frozen", "missing-gradient", 1, "first.bias", "gets no gradient"),
    ("fp16 untied", "parameters", 1, "second.weight", "is tied to third.weight in the reference"),
    ("fp16 seed=1", "starting-weights", 1, "first.weight", "starts from other values"),
    ("fp16 data_seed=1", "data", 1, None, "other samples"),
    ("bn fp16 stay_in_eval", "mode", 6, "norm", "trains in eval mode"),
    ("bn fp16 momentum=0.3", "buffers", 1, "", "Training itself is still in its bands"),
    ("fp16 held_out=1.2", "held-out", 5, "held_out_loss", "Training itself is still in its bands"),
    (
        "fp16 bad_log",
        "non-finite",
        7,
        "gate",
        r"aten.log in gate first made inf \(float16\).*forward.*In fp32 the same",
    ),
    ("fp16 bad_sqrt", "scale-collapse", 7, "gate", r"aten.div in gate first made .* in the backward"),
    ("fp16 unscaled half_weights", "non-finite", 1, "", "in the optimizer of step 1"),
    ("fp16 wrong_backward", "kernel-mismatch", 1, "gate", "finite differences"),
    ("fp16 doubling", "scale-rule", 6, None, "from 1024 to 2.11"),
    ("fp16 lr=3", "recipe-unstable", 2, None, "precision is not to blame"),
    ("fp16 forked_ranks bypass", "rank-divergence", 1, "first.weight", "Call the DDP wrapper"),
    ("fp16 forked_ranks same_batch", "duplicate-data", 1, "rank 1", "same samples"),
    ("fp16 jitter=0.3", "nondeterministic", 1, None, "Two identical runs"),
    ("fp16 at=12 do=optimizer.state.clear()", "curve", 12, "", "rounding explains"),
]


@pytest.mark.parametrize(("words", "cause", "step", "where", "message"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_the_cause_leads(lab, words, cause, step, where, message):
    result = lab.mlp(words)
    assert result.outcome == "failed", result.reason
    lead = result.findings[0]
    assert (lead.cause, lead.step) == (cause, step), result.findings
    assert lead.where if where == "" else lead.where == where
    assert re.search(message, lead.message), repr(lead.message)
    assert len(lead.message.splitlines()) >= 2, "it gives no remedy"


def test_a_coarser_format_than_declared(lab):
    assert lab.mlp("bf16", precision="fp32").cause == "kernel-mismatch"


def test_updates_that_round_away(lab):
    result = lab.judge("python mlp.py lr=0.0003 bf16 half_weights", "python mlp.py lr=0.0003", {"must_learn": False})
    assert result.cause == "lost-updates"


def test_noise_within_the_bands_shows_when_a_case_is_repeated(lab):
    assert lab.mlp("jitter=1e-5").outcome == "passed"
    assert lab.mlp("jitter=1e-5", repeat=True).cause == "nondeterministic"


def test_every_cause_has_its_row_in_the_manual(repository):
    rows = re.findall(r"^\| `([a-z-]+)` \|", (repository / "docs" / "causes.md").read_text(), re.MULTILINE)
    assert rows == list(CAUSES)


def test_master_weights_that_never_reach_the_model(lab):
    assert lab.judge("python master_weights.py fp16 no_copy", "python master_weights.py").cause == "stale-weights"


def test_clipping_does_not_hide_which_tensor_is_off(lab):
    lead = lab.mlp("fp16 at=1 'do=bare.head.bias.register_hook(lambda x: x * 1024)'").findings[0]
    assert (lead.cause, lead.where) == ("gradient-scale", "head.bias")
    assert "That is the loss scale" in lead.message


def test_a_factor_that_comes_after_clipping(lab):
    assert lab.mlp("fp16", plant={"gradient": 1.25}).cause == "gradient-scale"
