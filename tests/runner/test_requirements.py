import pytest

from convcheck.runner.hardware import Gpu, Hardware
from convcheck.runner.requirements import count_ranks, spans_nodes, why_it_cannot_run

V100, H100 = Gpu("0", "V100", 7), Gpu("0", "H100", 9)


@pytest.mark.parametrize(
    ("case", "hardware", "why"),
    [
        ({"precision": "tf32"}, Hardware("cpu", 2), "TF32 needs a GPU"),
        ({"compile": "xla"}, Hardware("cpu", 2, no_xla="install it"), "install it"),
        ({"ranks": 2}, Hardware("cuda", 2, [H100]), "it needs 2 GPUs"),
        ({"precision": "bf16"}, Hardware("cuda", 2, [V100]), "V100 has no native bf16"),
        ({"precision": "bf16"}, Hardware("cuda", 2, [H100]), None),
        ({"precision": "tf32", "compile": "xla"}, Hardware("cuda", 2, [H100]), "no TF32"),
        ({"order": "ddp device optimizer"}, Hardware("cuda", 2, [H100]), "`ddp` comes before `device`"),
        ({"order": "ddp device optimizer"}, Hardware("cpu", 2), None),
        ({"order": "device optimizer ddp"}, Hardware("cuda", 2, [H100], no_nccl="no NCCL"), "no NCCL"),
        ({"ranks": 4}, Hardware("cpu", 2), None),
    ],
)
def test_what_the_hardware_cannot_run(lab, case, hardware, why):
    suite = lab.jobs(recipe={"micro_batch": 8}, cases=[{"name": "x", **case}]).suite
    reason = why_it_cannot_run(suite, suite.cases[0], hardware)
    assert reason is None if why is None else why in reason


@pytest.mark.parametrize(
    ("command", "on_four_gpus", "on_a_cpu"),
    [
        ("python train.py --num_processes 3 -n 5", 1, 1),
        ("python train.py --deepspeed zero.json --strategy deepspeed x", 1, 1),
        ("torchrun train.py", 1, 1),
        ("torchrun --standalone --nproc_per_node=2 train.py", 2, 2),
        ("torchrun --nproc 3 train.py", 3, 3),
        ("/env/bin/torchrun --nproc-per-node gpu train.py", 4, 1),
        ("python -m torch.distributed.run --nproc-per-node auto train.py", 4, 1),
        ("bash -c 'cd a && torchrun --nproc-per-node=$N train.py'", 4, 1),
        ("./launch.sh --nproc-per-node 2", 2, 2),
        ("accelerate launch train.py", 4, 1),
        ("uv run accelerate launch --num_processes 2 train.py", 2, 2),
        ("deepspeed train.py", 4, 1),
        ("mpirun -np 2 python train.py", 2, 2),
    ],
)
def test_a_launcher_gets_the_gpus_that_it_asks_for(lab, command, on_four_gpus, on_a_cpu):
    case = lab.jobs(reference={"command": "x"}, cases=[{"name": "x", "command": command}]).suite.cases[0]
    assert count_ranks(case, Hardware("cuda", 2, [H100] * 4)) == on_four_gpus
    assert count_ranks(case, Hardware("cpu", 2)) == on_a_cpu


def test_a_launcher_that_starts_one_rank_is_no_test_of_ddp(lab):
    result = lab.mlp("--nproc-per-node gpu")
    (entry,) = result.not_checked
    assert entry.check == "rank-divergence" and "launcher" in entry.reason


@pytest.mark.parametrize(
    ("command", "keys", "spans"),
    [
        ("srun -N 2 python train.py", {}, True),
        ("bash -c 'cd a && /usr/bin/srun ./node.sh'", {}, True),
        ("torchrun --nnodes=2 train.py", {}, True),
        ("torchrun --nnodes 1:4 train.py", {}, True),
        ("accelerate launch --num_machines 12 train.py", {}, True),
        ("deepspeed --hostfile hosts train.py", {}, True),
        ("mpirun -np 4 -H a,b python train.py", {}, True),
        ("./launch.sh", {"spans_nodes": True}, True),
        ("torchrun --nnodes=1 --nproc-per-node 2 train.py", {}, False),
        ("torchrun --nnodes 1:1 train.py", {}, False),
        ("python train.py --name srun -H 64", {}, False),
        ("srun python train.py", {"spans_nodes": False}, False),
    ],
)
def test_which_commands_span_nodes(lab, command, keys, spans):
    case = lab.jobs(reference={"command": "x"}, cases=[{"name": "x", "command": command, **keys}]).suite.cases[0]
    assert spans_nodes(case) == spans
