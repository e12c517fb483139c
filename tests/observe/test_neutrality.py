"""Under the same numerics settings, watching changes no bit of training."""

import os
import subprocess
import sys

import pytest

from convcheck.judge.jobs import Variation
from convcheck.trace.events import Headroom, Modules
from convcheck.trace.watch import ProbePlan

DIGEST = (
    "import hashlib; print('digest', rank, hashlib.sha256(b''.join(x.float().numpy().tobytes() "
    "for x in [*bare.state_dict().values(), torch.get_rng_state()])).hexdigest(), flush=True); sys.exit()"
)
UNWATCHED = (
    "import runpy; from convcheck.observe.start import apply_numerics; from convcheck.trace.watch import Numerics; "
    "kernels = apply_numerics(Numerics()); runpy.run_path('mlp.py')"
)


def digests(log):
    return [line for line in log.splitlines() if line.startswith("digest")]


@pytest.mark.parametrize(
    "words", ["bn fp16 scale=1048576 parts=2", "bn fp16 checkpoint=other fused", "bf16 half_weights"]
)
def test_weights_buffers_and_generators_are_those_of_an_unwatched_run(lab, words):
    arguments = [*words.split(), "at=12", f"do={DIGEST}"]
    jobs = lab.jobs(reference={"command": ["python", "mlp.py", *arguments]})
    watched = jobs.rerun("watched", jobs.suite.reference, Variation(probes=ProbePlan(list(range(1, 12)))))
    bare = subprocess.run(
        [sys.executable, "-c", UNWATCHED, *arguments],
        cwd=lab.programs,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert len(watched.ranks[0].probed(Modules)) == 11
    assert digests((watched.folder / "rank0.log").read_text()) == digests(bare.stdout) != [], bare.stderr


def test_probes_leave_ddps_reducer_alone(lab):
    jobs = lab.jobs(reference={"command": "python mlp.py bn fp16 forked_ranks"})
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


def test_watching_does_not_split_a_compiled_graph(lab):
    assert "Graphs compiled: 2." in lab.mlp("bf16 compile=aot_eager").notes  # one to train, one to evaluate
