"""Why a run cannot be judged, and what to do about it."""

from __future__ import annotations

import itertools
import math
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from convcheck.core.ci_commands import defused
from convcheck.core.findings import Finding, found, more, some
from convcheck.runner.job import Run, log_file
from convcheck.trace.folder import FAULT

_LOG_BYTES = 65536
_GPU_IS_FULL = "It ran out of GPU memory, with no other run of convcheck's on the card. Lower the micro-batch."
"""A run that fails while it shares a card is run again alone, so fewer jobs would not help."""
_ADVICE = {
    "does not have a deterministic implementation": "Set `deterministic: false` in the suite to allow that operator.",
    "cuDNN SDPA is not deterministic": "Set `deterministic: false` in the suite to allow cuDNN's attention.",
    "invalid device ordinal": "It wants more GPUs than it was given. Set `gpus:` in the case.",
    "Duplicate GPU detected": "It wants more GPUs than it was given. Set `gpus:` in the case.",
    "CUDA out of memory": _GPU_IS_FULL,
    "CUDA error: out of memory": _GPU_IS_FULL,
    "_STATUS_ALLOC_FAILED": _GPU_IS_FULL,
    "out of memory": "It ran out of memory. Lower --jobs, or the micro-batch.",
    "can't allocate memory": "It ran out of memory. Lower --jobs, or the micro-batch.",
    "MemoryError": "It ran out of memory. Lower --jobs, or the micro-batch.",
    "No space left on device": "A write found no space, though TMPDIR, --out and its other folders have some now.",
    "No module named 'torch'": "That interpreter has no torch. Name the right one in the command.",
}
# How torch, Lightning, Transformers and scripts themselves say that they need CUDA.
_WANTS_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|NVIDIA driver on your system is too old"
    r"|only supported with GPUs|doesn't have NCCL|deserialize object on a CUDA device|Cannot access accelerator"
    r"|No supported gpu backend|CUDAAccelerator. can not run|doesn't support bf16/gpu|assert .*cuda\.is_available"
    r"|(?:requires?|needs?) (?:an? )?(?:CUDA|GPU)|(?:CUDA|GPU) (?:is )?(?:required|not available|unavailable)",
    re.IGNORECASE,
)


def find_run_error(run: Run) -> str | None:
    """None for a run that took all its steps, or was stopped because its verdict was certain."""
    if (run.folder / FAULT).exists():
        return _own_fault(run)
    headline, rank = _headline(run)
    if headline is None:
        return None
    headline = run.job.secrets.hidden_in_prose(headline)
    rank = rank if run.job.ranks > 1 else 0
    whole = _read_end(run, rank)
    if run.ending.status == "crashed" and not run.job.gpus and (said := _demand_for_cuda(whole)):
        return (
            f"The program demands CUDA ({said}), and this run has no GPU. Run it on one, give it its own CPU flag, "
            "or set `needs_gpu: true` to skip the suite here."
        )
    advice = next((f" {text}" for sign, text in _ADVICE.items() if sign in whole), "")
    if full_disk := run.ending.changes.full_disk:
        advice = "" if full_disk in headline else f" {full_disk}"
    end = end_of_log(run, rank)
    if run.ending.code == 1 and not advice and end.count("\n") == 2:  # its log is one line, and that is the reason
        advice = f" {end.splitlines()[-1].strip()}"
    return f"{headline}{advice}{end}"


def _own_fault(run: Run) -> str:
    account = (run.folder / FAULT).read_text(encoding="utf-8")
    fault = defused(account.partition("\n")[0][:500].rstrip("."))
    if "out of memory" in fault:
        return f"convcheck's own measurements ran out of memory, at {fault}. Lower the micro-batch."
    return (
        f"convcheck itself broke while watching the program, at {fault}. Please report this.\n"
        f"The traceback is in {log_file(run.folder, 0).parent}."
    )


def _demand_for_cuda(log: str) -> str | None:
    """Looked for in its last words alone: many programs mention a missing GPU, and carry on."""
    lines = excerpt(log).splitlines()
    last = next((x for line in reversed(lines[-3:]) if (x := _WANTS_CUDA.search(line))), None)
    if last is None or (last.string != lines[-1] and not last[0].startswith("assert")):
        return None
    frames = re.findall(r'File "(?:.*/)?(.*)", line (\d+)', "\n".join(lines))
    return ":".join(frames[-1]) if frames else last[0]


def end_of_log(run: Run, rank: int = 0) -> str:
    tail = defused(excerpt(_read_end(run, rank)))
    return f"\nEnd of {log_file(run.folder, rank)}:\n{tail}" if tail else ""


def _headline(run: Run) -> tuple[str | None, int]:
    ending, ranks, wanted = run.ending, run.ranks, run.job.watch.steps
    world = max([run.job.ranks, *(trace.world for trace in ranks)])
    taken = {trace.rank: len(trace.steps) for trace in ranks}
    if ending.status == "unstarted":
        return f"It could not be started: {ending.detail}", 0
    if ending.status == "lost":
        advice = "" if ending.detail else " If the system did that, it ran out of memory: lower --jobs."
        return f"Its worker was killed{ending.detail}.{advice}", 0
    if why := next((trace.unreadable for trace in ranks if trace.unreadable), None):
        return f"convcheck cannot judge it: {why}.", 0
    if any(trace.stop == "captured" for trace in ranks):
        return (
            "It captures its backward or its optimizer's step in a CUDA graph, whose replays convcheck cannot watch. "
            "Switch that off for the check. Graphs of the model alone, as torch.compile makes them, can be judged."
        ), 0
    complete = len(taken) == world and min(taken.values()) >= wanted
    if any(x.refusal or x.stop == "lost" for x in ranks) or (complete and all(x.stop == "done" for x in ranks)):
        return _repeated(run), 0  # how a program behaves once it has been stopped is of no concern
    # Ranks that step together have all stepped, so one that has written nothing was not watched.
    if run.job.spans_nodes and any(taken.values()) and (unseen := [x for x in range(world) if x not in taken]):
        return (
            f"Of {world} ranks, {some(unseen)} left no trace in {run.folder}. Every node must see --out and convcheck "
            "at the same paths, and be given PYTHONPATH and the CONVCHECK_ variables."
        ), 0
    if ending.status == "timeout":
        progress = {trace.rank: trace.events for trace in ranks}
        slowest = min(range(world), key=lambda rank: progress.get(rank, -1))
        hung = world > 1 and len({progress.get(rank) for rank in range(world)}) > 1
        who = f"Rank {slowest} hung, and the run" if hung else "It"
        done = f"{taken.get(slowest, 0)} of {wanted} steps"
        return (
            f"{who} timed out after {run.job.timeout:g} s, with {done} taken. If it is only slow, raise "
            "--timeout, or `timeout:` in a suite.",
            slowest,
        )
    if ending.status == "crashed":
        who = f"Rank {ending.rank}" if run.job.ranks > 1 else "The program"
        death = f"{who} {_death(ending.code)} after {taken.get(ending.rank, 0)} of {wanted} steps."
        return " ".join(filter(None, [death, file_problem(run, is_whole=False)])), ending.rank
    if not complete and (reason := file_problem(run, is_whole=False)):
        return f"The program ended after {min(taken.values(), default=0)} of {wanted} steps. {reason}", 0
    if ranks and not any(taken.values()):
        return (
            "The program ran a model, but took no optimizer step that convcheck could see. It must step a "
            "torch.optim.Optimizer, or build none and change its weights in place after `backward()`."
        ), 0
    if not any(taken.values()):
        nodes = " Its nodes must see --out and convcheck at the same paths." if run.job.spans_nodes else ""
        return (
            "The program took no optimizer step that convcheck could see. It must step a torch.optim.Optimizer, or "
            "build none and write to its weights after `backward()`, "
            f"under a Python that reads PYTHONPATH (so not `python -I` or `-E`, and not in a container).{nodes}"
        ), 0
    if not complete:
        rank = min(range(world), key=lambda rank: taken.get(rank, 0))
        who = f"Rank {rank}" if world > 1 else "The program"
        return (
            f"{who} ended after {taken.get(rank, 0)} of {wanted} steps. Let it train longer, or lower `steps:`.",
            rank,
        )
    return _repeated(run), 0


def _repeated(run: Run) -> str | None:
    if any([step.step for step in trace.steps] != list(range(1, len(trace.steps) + 1)) for trace in run.ranks):
        return "Several processes trained at once outside a torch.distributed group, so they cannot be told apart."
    return file_problem(run, is_whole=True)


def _death(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in signal.Signals._value2member_map_ else f"signal {-code}"
    return f"was killed by {name}" + (" (as when memory runs out)" if name == "SIGKILL" else "")


def _read_end(run: Run, rank: int) -> str:
    try:
        return log_file(run.folder, rank).read_bytes()[-_LOG_BYTES:].decode(errors="replace")
    except OSError:
        return ""


_LIMITS = (
    "only Python's own calls, torch.save and safetensors are guarded. Their writes by an absolute path are refused. "
    "Other C code and child processes can change your real files. The program's runs take turns."
)
PYTHON_ONLY = f"This machine allows neither overlay mounts nor the interception of system calls, so {_LIMITS}"
ACROSS_NODES = f"A command spans nodes, so {_LIMITS}"
_REMEDY = (
    "Give the program a path under {scratch} for that, which is a new folder in each run. If every run may really "
    "write there, pass --writable PATH, or list it under `writable:` in a suite."
)


def file_problem(run: Run, is_whole: bool) -> str | None:
    """Why the run cannot be judged. A program that carried on after a refused write can be."""
    changes = run.ending.changes
    if changes.full_disk and run.ending.status != "finished":
        return changes.full_disk
    if changes.refused and not is_whole:
        return f"{_refusal(changes.refused)} {_REMEDY}"
    if path := changes.resumed_from:
        return (
            f"It resumed from {path}, which is writable, and which its runs also write. "
            "Keep checkpoints out of the writable paths, so that no run finds another's."
        )
    return None


def file_warnings(run: Run) -> Iterator[Finding]:
    if (refused := run.ending.changes.refused) and run.ending.status != "crashed":
        yield found("files", None, next(iter(refused)), _refusal(refused), _REMEDY, severity="warning")


def file_notes(run: Run) -> Iterator[str]:
    if own := run.ending.changes.discarded:
        yield f"It wrote or deleted {some(own, 3)} in a private view of your files, which has been discarded."


def _refusal(refused: dict[str, str]) -> str:
    path, reason = list(refused.items())[-1]
    return f"convcheck refused the program's use of {path}, because {reason}.{more(len(refused) - 1, 'path')}"


_LOG_LINES = 15
_OF_A_STACK = 8
_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_TRAINER = f"{_PACKAGE}train{os.sep}"
"""In a built-in case it is the program, so its frames stay."""
_FORK_SERVER = f"{_PACKAGE}runner{os.sep}"
_LIBRARY = re.compile(rf"-packages/|/lib/python3|^<|^{re.escape(_PACKAGE)}")
_RANK = re.compile(r"^\[rank\d+\]: ")
_VIEW = re.compile(r"""(?<![^\s"'(=])/[^\s"']*?/convcheck-\w+/view(?=/)""")
"""What a view of links puts before a real path."""
_EXCEPTION_CONTEXT, _LAST_WORDS = 6, 3
"""Lines that are kept before the first line of a long exception, and at the very end of its log."""


def excerpt(text: str) -> str:
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n") if line.strip()]
    # torchrun ends with a long summary of its own. The first rank to fail has the cause.
    if tagged := [match[0] for line in lines if (match := re.match(r"\[rank\d+\]:(?= Traceback)", line))]:
        lines = [line for line in lines if line.startswith(f"{tagged[0]} ")]
    lines = _without_library_frames([_VIEW.sub("", line[:2000]) for line in lines])
    if dumps := [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]:
        stacks = [lines[start:end] for start, end in zip(dumps, [*dumps[1:], len(lines)], strict=True)]
        # A launcher, an idle thread and a rank that waits for another are all deep inside libraries.
        nearest = min(reversed(stacks), key=_depth_in_libraries)
        nearest = list(itertools.takewhile(lambda line: _FORK_SERVER not in line, nearest))
        lines = lines[max(dumps[0] + _OF_A_STACK - _LOG_LINES, 0) : dumps[0]] + nearest[:_OF_A_STACK]
    return "\n".join(f"  {line[:300]}" for line in _shortened(lines))


def _depth_in_libraries(stack: list[str]) -> float:
    """The calls between the program's own code and where the stack was taken. Its innermost comes first."""
    files = (match[1] for line in stack if (match := re.match(r'  File "(.*)", line', line)))
    own = (at for at, file in enumerate(files) if file.startswith(_TRAINER) or not _LIBRARY.search(file))
    return next(own, math.inf)


def _shortened(lines: list[str]) -> list[str]:
    """The last lines. Where an exception's message would fill them, its start and the place that raised it too."""
    at = _last_exception(lines)
    if at is None or max(at - 2, 0) >= len(lines) - _LOG_LINES:
        return lines[-_LOG_LINES:]
    start = max(at - _EXCEPTION_CONTEXT, 0)
    end = start + _LOG_LINES - _LAST_WORDS - 1
    if len(lines) - start <= _LOG_LINES:
        return lines[start:]
    return [*lines[start:end], f"[{len(lines) - end - _LAST_WORDS} lines left out]", *lines[-_LAST_WORDS:]]


def _last_exception(lines: list[str]) -> int | None:
    """The first line of its message. Those that Python ignores, as in an exit hook, are no cause of death."""
    first, in_traceback, previous = None, False, ""
    for at, line in enumerate(lines):
        body = _RANK.sub("", line)
        if body == "Traceback (most recent call last):":
            in_traceback = not previous.startswith("Exception ignored")
        elif in_traceback and not body.startswith(" "):
            first, in_traceback = at, False
        previous = body
    return first


def _without_library_frames(lines: list[str]) -> list[str]:
    """Those of torch and of convcheck's hooks would push the program's own line out of sight."""
    kept, hiding = [], False
    for line in lines:
        body = _RANK.sub("", line)
        if frame := re.match(r'  File "(.*)", line \d+, in ', body):
            hiding = "-packages/" in frame[1] or frame[1].startswith(("<frozen", _PACKAGE))
            hiding = hiding and not frame[1].startswith(_TRAINER)
        elif not body.startswith("    "):
            hiding = False
        if not hiding:
            kept.append(line)
    return kept
