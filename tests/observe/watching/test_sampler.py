"""Real jobs under the sampler: their results are those of a plain run, and their faults are found."""

import pytest
from watched_jobs import line_of, run_jobs

HEALTHY = [
    "bn prod subclass evaluate foreach",
    "fp16 scale=4194304 parts=2 bn workers steps=20",
    "fp16 scale=4194304 fused checkpoint=other steps=20",
    "checkpoint=reentrant custom",
    "validate",
    "ddp parts=2",
    "compile=model bn",
    "twice careless skips=isfinite steps=20",
    "rollout=18 steps=4",
]
SLOW_HEALTHY = ["fsdp", "compile=step", "compile=layer ddp checkpoint=other", "compile=model backend=inductor"]
SABOTAGE = "at=3 do=import convcheck.observe.{0} as x; x.{1} = lambda *args, **kwargs: {2}"
BROKEN = {
    SABOTAGE.format("shadow.step", "ShadowStep.backward_ends", "1 / 0"): "precision-loss and the loss gap",
    SABOTAGE.format("shadow.step", "Shadows.run_operator", "bytearray(2**60)"): "precision-loss and the loss gap",
    SABOTAGE.format("observer", "Observer.after_update", "1 / 0"): "samples of steps",
    SABOTAGE.format("watching.losses", "Losses.end_step", "1 / 0"): "the loss between samples",
    "compile=model " + SABOTAGE.format("watching.compiled", "_Interpreter.call_method", "1 / 0"): "compiled code",
}
FAULTY = {
    "angles": ("precision-loss", 2, "angles"),
    "angles compile=model": ("precision-loss", 2, "angles"),
    "fp16 forget_unscale scale=4096": ("clip-before-unscale", 1, "clip"),
    "half_weights lr=1e-5 foreach": ("lost-updates", 1, None),
    "ddp same_data": ("duplicate-data", 1, None),
    "exp spike_from=6 spike_to=6 bn counts": ("non-finite", 6, "exp"),
    "masked spike_from=6 spike_to=6": ("non-finite", 6, "masked"),
    "exp spike_from=6 spike_to=6 exits": ("non-finite", 6, "exp"),
    "exp spike_from=1 spike_to=1": ("non-finite", 1, "exp"),
    "exp spike_from=6 spike_to=6 compile=model": ("non-finite", 6, "exp"),
}
ONE_BATCH, ALL_BATCHES = "spike_from=6 spike_to=6", "spike_from=6 spike_to=99 steps=24"
SKIPPING = {
    f"exp {ONE_BATCH} skips=isfinite bn counts": ("warning", "exp"),
    f"exp {ONE_BATCH} skips=unequal compile=model": ("warning", "exp"),
    f"masked {ONE_BATCH} skips=unequal": ("warning", "unequal"),
    "exp spike_from=6 spike_to=9 fp16 steps=16 counts": ("warning", "exp"),
    f"exp {ONE_BATCH} cleans": ("warning", "exp"),
    f"exp {ONE_BATCH} zeroes": ("warning", "exp"),
    f"exp {ALL_BATCHES} cleans": ("failure", "exp"),
    f"exp {ALL_BATCHES} fp16": ("failure", "exp"),
    f"exp {ALL_BATCHES} skips=float": ("failure", "exp"),
    f"masked {ALL_BATCHES} skips=detached": ("failure", "masked"),
    f"exp {ALL_BATCHES} skips=tensor": ("failure", "exp"),
    f"exp {ALL_BATCHES} skips=isfinite compile=step": ("failure", "isfinite"),
    f"exp {ALL_BATCHES} compile=test": ("failure", "compiled test"),
}
SIGNALLED = [
    f"at=3 do=import signal, convcheck.observe.{module} as x; signal.signal(14, lambda *_: sys.preempted); "
    f"x.{method} = lambda *_: signal.raise_signal(14)"
    for module, method in [("shadow.fp32_lane", "Fp32Lane.prepare"), ("shadow.fp32_lane", "Fp32Lane.add_loss")]
]
DRIFTED = ["offset=600 steps=40", "offset=600 steps=40 compile=model", "offset=600 steps=40 fsdp"]


def run_both(factory, compared, only_watched=()):
    plain = run_jobs(factory.mktemp("plain"), compared)
    return plain, run_jobs(factory.mktemp("watched"), [*compared, *only_watched], every=4)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    non_finite = [x for x in FAULTY if "spike" in x and "exits" not in x]
    others = [x for x in FAULTY if x not in non_finite]
    return run_both(
        tmp_path_factory, [*HEALTHY, *BROKEN, *non_finite, *SKIPPING], [*others, *DRIFTED, *SIGNALLED, "steps=2"]
    )


def assert_unchanged(plain, watched):
    """The line with the checksum also counts the compiled graphs."""
    assert plain.checksums, plain.stderr
    assert watched.checksums, watched.stderr
    assert (watched.checksums, watched.stderr) == (plain.checksums, plain.stderr)


def assert_healthy(plain, watched):
    assert_unchanged(plain, watched)
    assert (watched.result.outcome, watched.findings, watched.dropped) == ("passed", [], {})
    assert len(watched.result.samples) >= 2
    assert watched.result.loss_gap and abs(watched.result.loss_gap_share) < 0.005


@pytest.mark.parametrize("words", HEALTHY)
def test_a_healthy_job_is_sampled_and_keeps_every_bit(jobs, words):
    assert_healthy(*(x[words] for x in jobs))


@pytest.mark.slow
def test_so_is_a_sharded_or_compiled_one(tmp_path_factory):
    plain, watched = run_both(tmp_path_factory, SLOW_HEALTHY)
    for words in SLOW_HEALTHY:
        assert_healthy(plain[words], watched[words])


@pytest.mark.slow
def test_so_is_one_on_a_gpu(tmp_path_factory, gpu):
    variants = ["device=cuda bn", "device=cuda rnn", "device=cuda fp16 scale=4194304 fused steps=20"]
    plain, watched = run_both(tmp_path_factory, variants)
    for words in variants:
        assert_healthy(plain[words], watched[words])


@pytest.mark.slow
def test_a_skipped_batch_is_seen_on_a_gpu(tmp_path, gpu):
    (job,) = run_jobs(tmp_path, [f"device=cuda masked {ONE_BATCH} skips=isfinite"], every=4).values()
    assert job.findings == [("non-finite", line_of("isfinite"))]
    assert "`convcheck check`" in job.result.findings[0].message


def test_watching_goes_on_after_losses_that_the_scaler_absorbs(jobs):
    result = jobs[1]["exp spike_from=6 spike_to=9 fp16 steps=16 counts"].result
    assert (result.outcome, result.samples[-1].step) == ("passed", 16)
    assert "in 4 steps up to step 9" in result.findings[0].seen


def test_a_job_that_ends_as_another_sample_begins_keeps_its_last_one(jobs):
    assert [x.step for x in jobs[1]["steps=2"].result.samples] == [2]


@pytest.mark.parametrize("words", BROKEN)
def test_an_error_in_convcheck_drops_one_part_and_leaves_the_job_alone(jobs, words):
    plain, watched = (x[words] for x in jobs)
    assert_unchanged(plain, watched)
    assert BROKEN[words] in watched.dropped


@pytest.mark.parametrize("words", SIGNALLED)
def test_what_a_signal_handler_raises_inside_convcheck_reaches_the_job(jobs, words):
    assert jobs[1][words].stderr.endswith("has no attribute 'preempted'\n")


@pytest.mark.parametrize("words", FAULTY)
def test_a_fault_is_found_with_its_step_and_line(jobs, words):
    (plain, watched), (cause, step, comment) = jobs, FAULTY[words]
    first = watched[words].result.findings[0]
    assert (first.cause, first.step) == (cause, step)
    assert comment is None or first.source.endswith(f"long_job.py:{line_of(comment)}")
    if words in plain:
        assert_unchanged(plain[words], watched[words])


@pytest.mark.parametrize("words", SKIPPING)
def test_batches_that_the_job_skips_or_absorbs_are_seen(jobs, words):
    (plain, watched), (severity, comment) = (x[words] for x in jobs), SKIPPING[words]
    assert_unchanged(plain, watched)
    assert (watched.findings, watched.dropped) == ([("non-finite", line_of(comment))], {})
    assert (watched.result.findings[0].severity, watched.result.findings[0].step) == (severity, 6)


@pytest.mark.parametrize("words", DRIFTED)
def test_large_logits_are_blamed_on_the_head(jobs, words):
    watched = jobs[1][words]
    assert watched.findings == [("precision-loss", line_of("head"))]
    assert watched.result.findings[0].where == "head"
