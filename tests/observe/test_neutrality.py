"""Under the same numerics settings, observing changes no bit of training."""

import os
import subprocess
import sys

import pytest

from convcheck.judge.jobs import Variation
from convcheck.trace.events import Headroom
from convcheck.trace.run_plan import ProbePlan

DIGEST = (
    "import hashlib; print('digest', rank, hashlib.sha256(b''.join(x.float().numpy().tobytes() "
    "for x in [*bare.state_dict().values(), torch.get_rng_state()])).hexdigest(), flush=True); sys.exit()"
)
VARIANTS = ["bn fp16 scale=1048576 parts=2", "bn fp16 checkpoint=other fused", "bf16 half_weights"]
UNOBSERVED = """
import gc; gc.disable()  # collections slow down the import of torch, and each fork
import os, runpy, sys, torch._dynamo
from convcheck.observe.start import apply_numerics
from convcheck.trace.run_plan import Numerics
for words in sys.argv[2:]:
    if os.fork() == 0:
        sys.argv[1:] = [*words.split(), "at=12", sys.argv[1]]
        kernels = apply_numerics(Numerics())
        try:
            runpy.run_path("mlp.py")
        except SystemExit:
            os._exit(0)
    os.wait()
os._exit(0)  # a normal exit spends a second on tearing torch down
"""


def find_digests(log):
    return [line for line in log.splitlines() if line.startswith("digest")]


@pytest.fixture(scope="module")
def unobserved_digests(lab):
    """One interpreter forks for each variant, because importing torch takes longer than the training."""
    command = [sys.executable, "-c", UNOBSERVED, f"do={DIGEST}", *VARIANTS]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=lab.programs, env=env, capture_output=True, text=True)
    assert len(find_digests(done.stdout)) == len(VARIANTS), done.stderr
    return dict(zip(VARIANTS, find_digests(done.stdout), strict=True))


@pytest.mark.parametrize("words", VARIANTS)
def test_weights_buffers_and_generators_are_those_of_an_unobserved_run(lab, unobserved_digests, words):
    jobs = lab.jobs(reference={"command": ["python", "mlp.py", *words.split(), "at=12", f"do={DIGEST}"]})
    run = jobs.rerun("probed", jobs.suite.reference, Variation(probes=ProbePlan(list(range(1, 12)))))
    assert 11 in {getattr(event, "step", None) for event in run.ranks[0].probes}
    assert find_digests((run.folder / "rank0.log").read_text()) == [unobserved_digests[words]]


def test_probes_leave_ddps_reducer_alone(lab):
    jobs = lab.jobs(reference={"command": "python mlp.py bn fp16 forked_ranks"}, steps=5)
    probed, plain = (
        jobs.rerun("run", jobs.suite.reference, Variation(probes=ProbePlan(x))).ranks for x in ([1, 2, 3], [])
    )
    assert len(probed[1].probed(Headroom)) == 3
    assert [x.records for x in probed] == [x.records for x in plain]


def test_two_runs_give_the_same_trace(lab):
    jobs = lab.jobs(
        recipe={"model": "transformer", "model_args": {"dropout": 0.1}},
        steps=4,
        cases=[{"name": "x", "precision": "fp16"}],
    )
    first, second = (
        (jobs.rerun("run", jobs.suite.cases[0], Variation(attempt=attempt)).folder / "trace-rank0.jsonl").read_bytes()
        for attempt in (0, 1)
    )
    assert first == second
