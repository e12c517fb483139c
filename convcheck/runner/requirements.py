"""What a case needs from the hardware: how many ranks it starts, and whether this machine can run it."""

from __future__ import annotations

import os
import re

from convcheck.core.formats import FORMATS
from convcheck.runner.hardware import Hardware
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case

# Each launcher, its option for the number of processes on one machine, and whether it uses every GPU by default.
_LAUNCHERS = (
    (r"torchrun|torch\.distributed\.(?:run|launch)", r"--nproc[-_a-z]*", False),
    (r"accelerate launch|accelerate-launch|accelerate\.commands\.launch", r"--num[-_]processes", True),
    (r"deepspeed", r"--num_gpus", True),
    (r"fabric run", r"--devices", False),
    (r"mpirun|mpiexec", r"-np?", False),
)
_ACROSS_NODES = re.compile(
    rf"(?:^|[;&|] ?|-c |exec )(?:\S*{os.sep})?srun "
    r"| --(?:nnodes|num[-_]machines|num[-_]nodes)[= ](?!1(?::1)?(?: |$))\S"
    r"| --hostfile[= ]|mpi(?:run|exec)(?: \S+)*? -(?:H|-?hosts?|hostfile|-?machinefile) "
)


def spans_nodes(case: Case) -> bool:
    """Whether the case's command starts ranks on other machines."""
    if case.spans_nodes is None:
        return bool(_ACROSS_NODES.search(" ".join(case.command or ())))
    return case.spans_nodes


def find_launched_count(case: Case) -> str | None:
    """Return how many processes the command's launcher starts: a number, or a word such as `gpu` for one per GPU.

    Return None if the command has no launcher.
    """
    words = " ".join(case.command or ())
    for launcher, option, takes_all in _LAUNCHERS:
        # The launcher must be in a program's position: first, after shell punctuation, or after `python -m`.
        if start := re.search(rf"(?:^|[;&|] ?|-[cm] |exec |run )(?:\S*{os.sep})?(?:{launcher}) ", words):
            given = re.search(rf" {option}[= ](\S+)", words[start.end() - 1 :])
            inherited = case.env.get("PET_NPROC_PER_NODE") if "torchrun" in launcher else None
            return given[1] if given else inherited or ("gpu" if takes_all else "1")
    given = re.search(r"--nproc[-_]per[-_]node[= ](\S+)", words)  # a script that passes it on to torchrun
    return given[1] if given else None


def count_ranks(case: Case, hardware: Hardware) -> int:
    if case.gpus or not case.command:
        return case.gpus or case.ranks
    count = find_launched_count(case) or "1"
    return max(int(count) if count.isdecimal() else len(hardware.gpus), 1)


def why_it_cannot_run(suite: Suite, case: Case, hardware: Hardware) -> str | None:
    """Return the reason to skip the case on this hardware, or None if it can run."""
    if why := _find_unmet_requirement(suite, case, hardware):
        return why
    if case.same_as and (why := _find_unmet_requirement(suite, suite.case(case.same_as), hardware)):
        return f"it must equal `{case.same_as}`, and {why}"
    return None


def _find_unmet_requirement(suite: Suite, case: Case, hardware: Hardware) -> str | None:
    if case.compile == "xla" and case.precision == "tf32":
        return "the XLA back end has no TF32: it computes fp32 in full."
    if case.compile == "xla" and hardware.no_xla:
        return hardware.no_xla
    if spans_nodes(case):  # this machine may be a login node
        return None
    declared = FORMATS[case.precision]
    if hardware.device == "cpu":
        if suite.file.needs_gpu:
            return "the suite needs a GPU."
        needs = f"{declared.name.upper()} needs a GPU of compute capability {declared.gpu_major}.0 or later."
        return None if declared.on_cpu else needs
    if (ranks := count_ranks(case, hardware)) > len(hardware.gpus):
        return f"it needs {ranks} GPUs, and convcheck can use {len(hardware.gpus)} here."
    oldest = min(hardware.gpus, key=lambda gpu: gpu.major)
    if oldest.major < declared.gpu_major:
        return f"the {oldest.name} has no native {case.precision}."
    order = case.resolved_order
    if "ddp" in order and order.index("ddp") < order.index("device"):
        return "`ddp` comes before `device`, and NCCL cannot broadcast a model that is still on the CPU."
    return hardware.no_nccl if "ddp" in order or case.shard else None
