"""Explains why a run cannot be judged: what happened, what to do about it, and the lines of its log that show it."""

from __future__ import annotations

import itertools
import math
import os
import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.findings import Finding, found, more, some
from convcheck.core.frames import is_library_file
from convcheck.runner.job import Run, log_file
from convcheck.trace.events import Unprobed
from convcheck.trace.folder import FAULT, IDLE

_GUARD_LIMITS = (
    "convcheck can protect your files only from Python's own calls, torch.save and safetensors. It refuses their "
    "writes to absolute paths. Other C code and child processes can change your real files. Runs happen one at a time."
)
PYTHON_ONLY = f"This machine allows neither overlay mounts nor the interception of system calls, so {_GUARD_LIMITS}"
ACROSS_NODES = f"A command spans several nodes, so {_GUARD_LIMITS}"
_REFUSAL_REMEDY = (
    "Have the program write under {scratch}, which convcheck replaces with a new folder in each run. To let every run "
    "really write to that path, add it to `writable:`."
)

# A run that fails on a shared GPU is retried alone, so fewer jobs would not help.
_GPU_IS_FULL = "It ran out of GPU memory, although no other convcheck run was using the GPU. Lower the micro-batch."
_HOST_IS_FULL = "It ran out of memory. Lower --jobs, or the micro-batch."
_TOO_FEW_GPUS = "It needs more GPUs than convcheck gave it. Give their number as `gpus:`."
_ADVICE = {
    "invalid device ordinal": _TOO_FEW_GPUS,
    "Duplicate GPU detected": _TOO_FEW_GPUS,
    "CUDA out of memory": _GPU_IS_FULL,
    "CUDA error: out of memory": _GPU_IS_FULL,
    "_STATUS_ALLOC_FAILED": _GPU_IS_FULL,
    "out of memory": _HOST_IS_FULL,
    "can't allocate memory": _HOST_IS_FULL,
    "MemoryError": _HOST_IS_FULL,
    "No space left on device": "A write failed on a full disk, although TMPDIR and --out have free space now.",
    "No module named 'torch'": "That interpreter has no torch. Name the right one in the command.",
}
"""Advice for a phrase in the log. The first phrase that occurs is used."""
# How torch, Lightning, Transformers and scripts themselves say that they need CUDA.
_WANTS_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|NVIDIA driver on your system is too old"
    r"|only supported with GPUs|doesn't have NCCL|deserialize object on a CUDA device|Cannot access accelerator"
    r"|No supported gpu backend|CUDAAccelerator. can not run|doesn't support bf16/gpu|assert .*cuda\.is_available"
    r"|(?:requires?|needs?) (?:an? )?(?:CUDA|GPU)|(?:CUDA|GPU) (?:is )?(?:required|not available|unavailable)",
    re.IGNORECASE,
)


_LOG_BYTES = 65536
_EXCERPT_LINES, _STACK_LINES = 15, 8
_LINES_BEFORE_EXCEPTION, _LINES_AT_END = 6, 3
_RUNNER = os.path.dirname(__file__) + os.sep
_OBSERVER = os.path.join("convcheck", "observe", "")
_RANK = re.compile(r"^\[rank\d+\]: ")
_VIEW = re.compile(r"""(?<![^\s"'(=])/[^\s"']*?/convcheck-\w+/view(?=/)""")
"""The prefix that a view of links puts before a real path."""


class _Error(NamedTuple):
    headline: str
    rank: int = 0
    """The rank whose log explains the error."""


def find_run_error(run: Run) -> str | None:
    """Return why the run cannot be judged, with advice and the end of its log.

    Return None for a run that took all its steps, or that was stopped because its verdict was certain.
    """
    if (run.folder / FAULT).exists():
        return _describe_internal_error(run)
    if (error := _classify(run)) is None:
        return None
    headline = run.job.secrets.hidden_in_prose(error.headline)
    rank = error.rank if run.job.ranks > 1 else 0  # a launcher's ranks all write to one log
    log = _read_log_end(run, rank)
    lines = escape_ci_commands(excerpt(log)).splitlines()
    if run.ending.status == "crashed" and not run.job.gpus and (place := _find_cuda_demand(lines)):
        return (
            f"The program demands CUDA ({place}), but this run has no GPU. Run convcheck on a machine with one, or "
            "pass the program's own CPU flag. To skip the suite here, set `needs_gpu: true`."
        )
    advice = next((text for phrase, text in _ADVICE.items() if phrase in log), "")
    if full_disk := run.ending.changes.full_disk:
        advice = "" if full_disk in headline else full_disk
    if run.ending.code == 1 and not advice and len(lines) == 1:  # as after `sys.exit("reason")`
        advice = lines[0].strip()
    if run.ending.status == "crashed" and not advice:
        advice = _find_exception_message(lines)  # tables and JUnit's `message` show only this first line
    return f"{headline} {advice}".rstrip() + end_of_log(run, rank)


def ran_out_of_memory(run: Run) -> bool:
    """Return whether the program or one of its probes ran out of memory, on a GPU or on the host."""
    texts = [x.reason for trace in run.ranks for x in trace.probed(Unprobed)]
    if run.ending.status == "crashed":
        texts.append(_read_log_end(run, run.ending.rank))
    phrases = [phrase for phrase, advice in _ADVICE.items() if advice in (_GPU_IS_FULL, _HOST_IS_FULL)]
    return run.ending.code == -signal.SIGKILL or any(phrase in text for phrase in phrases for text in texts)


def crashed_in_observer(run: Run) -> bool:
    """Return whether a probe may have caused a crash: by a signal, for lack of memory, or in a call that it wraps."""
    if run.ending.status != "crashed" or any(trace.stop for trace in run.ranks):
        return False
    rank = run.ending.rank if run.job.ranks > 1 else 0
    return run.ending.code < 0 or ran_out_of_memory(run) or _OBSERVER in _read_log_end(run, rank)


def end_of_log(run: Run, rank: int = 0) -> str:
    """Return the excerpt of a rank's log under a heading, to be appended to a message."""
    tail = escape_ci_commands(excerpt(_read_log_end(run, rank)))
    return f"\nEnd of {log_file(run.folder, rank)}:\n{tail}" if tail else ""


def file_warnings(run: Run) -> Iterator[Finding]:
    """Yield a warning if the program carried on after the file guard refused a write."""
    if (refused := run.ending.changes.refused) and run.ending.status != "crashed":
        yield found("files", None, next(iter(refused)), _describe_refusal(refused), _REFUSAL_REMEDY, severity="warning")


def file_notes(run: Run) -> Iterator[str]:
    if paths := run.ending.changes.discarded:
        yield f"The program wrote or deleted {some(paths, 3)}. convcheck discarded those changes."


def _classify(run: Run) -> _Error | None:
    ending, ranks, wanted = run.ending, run.ranks, run.job.run_plan.steps
    world = max([run.job.ranks, *(trace.world for trace in ranks)])
    taken = {trace.rank: len(trace.steps) for trace in ranks}
    if ending.status == "unstarted":
        return _Error(f"The run could not be started: {ending.detail}")
    if ending.status == "lost":
        return _Error(ending.detail)
    if why := next((trace.unreadable for trace in ranks if trace.unreadable), None):
        return _Error(f"convcheck cannot judge this program: {why}.")
    if any(trace.stop == "captured" for trace in ranks):
        return _Error(
            "The program captures its backward pass or optimizer step in a CUDA graph, and convcheck cannot observe "
            "a graph's replays. Switch that off for the check. Graphs of the model alone, as torch.compile makes "
            "them, are fine."
        )
    complete = len(taken) == world and min(taken.values()) >= wanted
    # Once the observer has stopped a program, it does not matter how the program then exits.
    if any(x.refusal or x.stop == "lost" for x in ranks) or (complete and all(x.stop == "done" for x in ranks)):
        return _check_complete_run(run)
    # Ranks step together, so a rank that has written nothing was not observed.
    if run.job.spans_nodes and any(taken.values()) and (unseen := [x for x in range(world) if x not in taken]):
        return _Error(
            f"Of {world} ranks, {some(unseen)} left no trace in {run.folder}. Every node must see --out and convcheck "
            "at the same paths, and must inherit PYTHONPATH and the CONVCHECK_ variables."
        )
    if ending.status == "timeout":
        return _describe_timeout(run, world, taken)
    if ending.status == "crashed":
        who = f"Rank {ending.rank}" if run.job.ranks > 1 else "The program"
        when = f"after step {last}" if (last := taken.get(ending.rank)) else "before its first optimizer step"
        headline = f"{who} {_describe_exit(ending.code)} {when}."
        return _Error(f"{headline} {_find_file_error(run, is_complete=False)}".rstrip(), ending.rank)
    return _check_complete_run(run) if complete else _describe_early_exit(run, world, taken)


def _check_complete_run(run: Run) -> _Error | None:
    if any([step.step for step in trace.steps] != list(range(1, len(trace.steps) + 1)) for trace in run.ranks):
        return _Error(
            "Several processes trained at once outside a torch.distributed group, so convcheck cannot tell their "
            "steps apart."
        )
    reason = _find_file_error(run, is_complete=True)
    return _Error(reason) if reason else None


def _describe_timeout(run: Run, world: int, taken: dict[int, int]) -> _Error:
    progress = {trace.rank: trace.events for trace in run.ranks}
    slowest = min(range(world), key=lambda rank: progress.get(rank, -1))
    is_behind = len({progress.get(rank) for rank in range(world)}) > 1
    who = f"Rank {slowest} hung, and the run" if is_behind else "The run"
    return _Error(
        f"{who} timed out after {run.job.timeout:g} s, with {taken.get(slowest, 0)} of {run.job.run_plan.steps} steps "
        "taken. If the program is only slow, raise `timeout:`.",
        slowest,
    )


def _describe_early_exit(run: Run, world: int, taken: dict[int, int]) -> _Error:
    """Explains a program that exited with code 0 before it had taken all its steps."""
    wanted = run.job.run_plan.steps
    if reason := _find_file_error(run, is_complete=False):
        return _Error(f"The program ended after {min(taken.values(), default=0)} of {wanted} steps. {reason}")
    if any(taken.values()):
        rank = min(range(world), key=lambda rank: taken.get(rank, 0))
        who = f"Rank {rank}" if world > 1 else "The program"
        advice = "Let it train longer, or lower `steps:`." if taken.get(rank, 0) > 1 else "Let it train longer."
        return _Error(f"{who} ended after {taken.get(rank, 0)} of {wanted} steps. {advice}", rank)
    no_step = (
        "took no optimizer step that convcheck could observe. It must either step a torch.optim.Optimizer, or build "
        "no optimizer and update its weights in place after `backward()`."
    )
    resumed = "If it resumes from a checkpoint, it needs steps left to take, so raise its last step or epoch."
    if run.ranks:
        return _Error(f"The program ran a model, but {no_step} {resumed}")
    if (run.folder / IDLE).exists() and not run.job.spans_nodes:
        return _Error(
            "The program imported torch and ended normally, but took no optimizer step and never called `backward()`. "
            f"{resumed} If it starts another process to train, that process must inherit its environment variables."
        )
    nodes = " Its nodes must see --out and convcheck at the same paths." if run.job.spans_nodes else ""
    return _Error(
        f"The program {no_step} Its Python must also read PYTHONPATH, which rules out `python -I`, `python -E` and "
        f"a command that starts a container.{nodes}"
    )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((x.name for x in signal.Signals if x == -code), f"signal {-code}")
    return f"was killed by {name}" + (" (as happens when memory runs out)" if name == "SIGKILL" else "")


def _describe_internal_error(run: Run) -> str:
    first_line = (run.folder / FAULT).read_text(encoding="utf-8").partition("\n")[0]
    fault = escape_ci_commands(first_line[:500].rstrip("."))
    if "out of memory" in fault:
        return f"convcheck's own measurements ran out of memory, at {fault}. Lower the micro-batch."
    return (
        f"convcheck itself broke while observing the program, at {fault}. Please report this bug.\n"
        f"The traceback is in {run.folder}."
    )


def _find_file_error(run: Run, is_complete: bool) -> str:
    """Return the file problem that keeps the run from being judged, or "". A complete run survives a refusal."""
    changes = run.ending.changes
    if changes.full_disk and run.ending.status != "finished":
        return changes.full_disk
    if changes.refused and not is_complete:
        return f"{_describe_refusal(changes.refused)} {_REFUSAL_REMEDY}"
    if path := changes.resumed_from:
        return (
            f"The program resumed from {path} and also wrote to it, so each run would start from the previous "
            "run's checkpoint. Keep checkpoints out of the paths given to `writable:`."
        )
    return ""


def _describe_refusal(refused: dict[str, str]) -> str:
    path, reason = list(refused.items())[-1]
    return f"convcheck refused the program's use of {path}, because {reason}.{more(len(refused) - 1, 'path')}"


def _find_exception_message(excerpt_lines: list[str]) -> str:
    lines = [line.removeprefix("  ") for line in excerpt_lines]
    at = _find_last_exception(lines)
    return "" if at is None else _RANK.sub("", lines[at])


def _find_cuda_demand(lines: list[str]) -> str | None:
    """Return the place, or else the words, with which a log ends by demanding CUDA.

    Only the last lines count, since many programs mention a missing GPU and carry on.
    """
    last = next((x for line in reversed(lines[-3:]) if (x := _WANTS_CUDA.search(line))), None)
    if last is None or (last.string != lines[-1] and not last[0].startswith("assert")):
        return None
    frames = re.findall(r'File "(?:.*/)?(.*)", line (\d+)', "\n".join(lines))
    return ":".join(frames[-1]) if frames else last[0]


def _read_log_end(run: Run, rank: int) -> str:
    try:
        return log_file(run.folder, rank).read_bytes()[-_LOG_BYTES:].decode(errors="replace")
    except OSError:
        return ""


def excerpt(text: str) -> str:
    """Return the few lines of a log that show why the program ended, or where it hung."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n") if line.strip()]
    # torchrun ends with a long summary of its own. The first rank to fail has the cause.
    if tagged := [match[0] for line in lines if (match := re.match(r"\[rank\d+\]:(?= Traceback)", line))]:
        lines = [line for line in lines if line.startswith(f"{tagged[0]} ")]
    lines = _without_library_frames([_VIEW.sub("", line[:2000]) for line in lines])
    if dumps := [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]:
        stacks = [lines[start:end] for start, end in zip(dumps, [*dumps[1:], len(lines)], strict=True)]
        # A launcher, an idle thread and a rank that waits for another are all deep inside libraries.
        nearest = min(reversed(stacks), key=_depth_in_libraries)
        nearest = list(itertools.takewhile(lambda line: _RUNNER not in line, nearest))
        lines = lines[max(dumps[0] + _STACK_LINES - _EXCERPT_LINES, 0) : dumps[0]] + nearest[:_STACK_LINES]
    return "\n".join(f"  {line[:300]}" for line in _shorten(lines))


def _depth_in_libraries(stack: list[str]) -> float:
    """Count the library frames between the top of a stack, which comes first, and the program's own code."""
    files = (match[1] for line in stack if (match := re.match(r'  File "(.*)", line', line)))
    own = (at for at, file in enumerate(files) if not is_library_file(file))
    return next(own, math.inf)


def _shorten(lines: list[str]) -> list[str]:
    """Keep the last lines. If an exception's message would fill them all, its start and its place are kept too."""
    at = _find_last_exception(lines)
    if at is None or max(at - 2, 0) >= len(lines) - _EXCERPT_LINES:
        return lines[-_EXCERPT_LINES:]
    start = max(at - _LINES_BEFORE_EXCEPTION, 0)
    end = start + _EXCERPT_LINES - _LINES_AT_END - 1
    if len(lines) - start <= _EXCERPT_LINES:
        return lines[start:]
    return [*lines[start:end], f"[{len(lines) - end - _LINES_AT_END} lines left out]", *lines[-_LINES_AT_END:]]


def _find_last_exception(lines: list[str]) -> int | None:
    """Return the index of the last exception's message. Those that Python ignores, as in exit hooks, are skipped."""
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
    """Drop the frames of libraries and of convcheck, which would push the program's own line out of the excerpt."""
    kept, hiding = [], False
    for line in lines:
        body = _RANK.sub("", line)
        if frame := re.match(r'  File "(.*)", line \d+, in ', body):
            hiding = is_library_file(frame[1])
        elif not body.startswith("    "):
            hiding = False
        if not hiding:
            kept.append(line)
    return kept
