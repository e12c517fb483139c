"""Records facts about the run as a whole: its software and hardware, the kernels that it used, and its resources.

Nothing is read from environment variables, which may hold secrets.
"""

from __future__ import annotations

import itertools
import os
import platform
import re
import resource
import statistics
import sys
from pathlib import Path

import torch

from convcheck.core import nvidia_smi
from convcheck.observe import private
from convcheck.observe.numerics.attention import AttentionChoice
from convcheck.observe.numerics.determinism import NondeterministicOperators, pin_convolution_algorithms
from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.recording.imports import IMPORTS
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import NONDETERMINISTIC
from convcheck.trace.usage import GpuMemory, Usage

_LIBRARIES = (
    *("torchvision", "torchaudio", "numpy", "jax", "triton"),
    *("transformers", "accelerate", "peft", "trl", "diffusers", "timm", "datasets", "lightning", "pytorch_lightning"),
    *("deepspeed", "torchtitan", "torchtune", "megatron.core", "unsloth"),
    *("torchao", "bitsandbytes", "transformer_engine", "flash_attn", "xformers", "liger_kernel"),
)
"""Libraries that affect training. A version is recorded only if the program has imported the library."""


def describe_environment(device: torch.device) -> dict[str, str]:
    facts = {"python": platform.python_version(), "torch": str(torch.__version__), "device": device.type}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            facts[name] = str(version)
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name(device)
        facts["cuda"] = str(torch.version.cuda)
        facts["cudnn"] = str(torch.backends.cudnn.version())
        facts["driver"] = next((card.driver for card in nvidia_smi.ask().cards), "unknown")
    facts["cpu"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    facts["threads"] = str(torch.get_num_threads())
    return facts


def count_compiled_graphs() -> dict[str, int | str]:
    if (dynamo := sys.modules.get("torch._dynamo.utils")) is None:
        return {"graphs": 0}
    if reason := private.explain_missing("graphs"):
        return {"graphs_unseen": reason}
    return {"graphs": int(dynamo.counters["stats"]["unique_graphs"])}


def measure_gpu_memory() -> GpuMemory:
    """Measure the first GPU only, because the result is used only to let single-GPU runs share a GPU."""
    if not torch.cuda.is_initialized():
        return GpuMemory()
    (free, total), stats = torch.cuda.mem_get_info(0), torch.cuda.memory_stats(0)
    peak, now = (stats.get(f"reserved_bytes.all.{which}", 0) for which in ("peak", "current"))
    return GpuMemory(peak / total, max(total - free - now, 0) / total, stats.get("num_ooms", 0))


def measure_peak_memory() -> int:
    """Return the most bytes that this process has held on its GPU, or if it uses none, on the host."""
    on_gpu = torch.cuda.is_initialized() and torch.cuda.max_memory_allocated()
    return on_gpu or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_usage(step_ends: list[float]) -> Usage:
    steps = [end - start for start, end in itertools.pairwise(step_ends)]
    return Usage(
        statistics.median(steps) if steps else None,
        measure_peak_memory(),
        IMPORTS.list_large_imports(),
        _describe_processor(),
        IMPORTS.list_dependencies(),
    )


def _describe_processor() -> str:
    """Name the CPU model, because a CI service's runners may share an instruction set and differ in speed."""
    listing = Path("/proc/cpuinfo").read_text() if os.access("/proc/cpuinfo", os.R_OK) else ""
    model = re.search(r"model name\s*: (.*)", listing)
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


class Notes:
    """The `notes` that every step's event repeats, in a program whose settings convcheck leaves alone."""

    def __init__(self) -> None:
        self.facts: dict[str, str | int] = {}

    def keep_settings(self) -> None:
        """Restore the settings that a program may have changed since its last forward pass."""

    def collect(self) -> dict[str, str | int]:
        self.facts.update(count_compiled_graphs())
        return self.facts


class RunNotes(Notes):
    """Also notes which kernels ran, and which settings convcheck overrode."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._nondeterministic = NondeterministicOperators()
        self._attention: dict[str, set[str]] = {"attention": set(), "attention_dropout": set()}
        kernels.on_attention = self._note_attention
        if reason := private.explain_missing("kernels"):
            self.facts["kernels_unseen"] = reason

    def keep_settings(self) -> None:
        self._nondeterministic.keep_listening()
        if pin_convolution_algorithms():
            self.facts["benchmark_overridden"] = 1

    def collect(self) -> dict[str, str | int]:
        if operators := self._nondeterministic.names:
            self.facts[NONDETERMINISTIC] = ", ".join(sorted(operators))
        if self._kernels.overrode_tf32:
            self.facts["tf32_overridden"] = 1
        if self._kernels.ran_rnn_in_fp16:
            self.facts["rnn_in_fp16"] = 1
        return super().collect()

    def _note_attention(self, choice: AttentionChoice) -> None:
        if Probing.active:
            return
        self._add_kernel("attention", choice.kernel)
        if choice.drew_dropout:
            self._add_kernel("attention_dropout", choice.kernel)
        if choice.replaced:
            self.facts["attention_replaced"] = choice.replaced

    def _add_kernel(self, fact: str, kernel: str) -> None:
        self._attention[fact].add(kernel)
        self.facts[fact] = " and ".join(sorted(self._attention[fact]))
