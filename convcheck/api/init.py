"""Watches a program for a few steps, and drafts a suite for it."""

from __future__ import annotations

import json
import math
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from convcheck.api.first_look import Program, jobs_for, sight
from convcheck.baseline import learning
from convcheck.core.findings import scale_text
from convcheck.core.formats import PRECISIONS, band_format
from convcheck.judge import record
from convcheck.judge.checks import precision
from convcheck.judge.jobs import Variation
from convcheck.judge.notes import notes_on_overrides
from convcheck.judge.progress import Progress
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine
from convcheck.runner.run_errors import file_notes, file_warnings
from convcheck.trace.held_out import held_out
from convcheck.trace.merge import merged
from convcheck.trace.signals import signals_of
from convcheck.trace.usage import Usage

WATCH_SECONDS = 120.0
_LAUNCHES = 3


@dataclass(frozen=True)
class Draft:
    seen: list[str]
    suite: str
    """The text of the suite file."""
    ready: bool
    """False if the reference's command needs an edit before it trains in fp32."""
    cost: str


@dataclass(frozen=True)
class _Keys:
    name: str
    program: Program
    cwd: str
    steps: int
    precision: str
    force_fp32: bool
    force_amp: list[str]
    preload: list[str] | None
    max_loss_gap: float | None


def draft(
    program: Program,
    path: Path,
    steps: int,
    asked: list[str],
    machine: Machine,
    folder: Path,
    progress: Progress,
    max_loss_gap: float | None = None,
) -> Draft:
    first_look = jobs_for(replace(program, timeout=program.timeout or WATCH_SECONDS), steps, machine, folder, progress)
    first_look.announce(_LAUNCHES)
    sighting = sight(first_look)
    jobs, run, taken = sighting.jobs, sighting.run, sighting.taken
    forced = sighting.precisions_to_force(asked)
    seen = _seen(run, taken)
    if run.ending.status == "finished" and taken < steps:
        steps = taken
        seen.append(f"It ended by itself after {taken} steps, so the suite has that many.")
    preload, ready = sighting.preload(), True
    file = jobs.suite.file.model_copy(update={"preload": False if preload is None else preload})
    jobs = replace(jobs, suite=replace(jobs.suite, file=file))
    short = None
    if sighting.needs_forced_fp32 or preload is not None:
        variation = Variation(steps=2, force_fp32=sighting.needs_forced_fp32)
        short = jobs.rerun("fp32", jobs.suite.cases[0], variation)
    if short and sighting.needs_forced_fp32:
        ready = bool(short.ranks and short.ranks[0].records) and precision.is_really_fp32(short.ranks)
        seen.append(
            "The reference is the same command, with mixed precision switched off from outside."
            if ready
            else "It cannot be switched to fp32 from outside, so the reference needs a command that trains in fp32."
        )
    name = (path.absolute().parent.name if path.stem == "convcheck" else "") or path.stem
    cwd = os.path.relpath(Path.cwd(), path.absolute().parent)
    force_fp32 = sighting.needs_forced_fp32 and ready
    keys = _Keys(name, program, cwd, steps, sighting.precision, force_fp32, forced, preload, max_loss_gap)
    timed = short if short and ready else run
    return Draft(seen, _text(keys, seen), ready, _cost(keys, timed, machine))


def _cost(keys: _Keys, timed: Run, machine: Machine) -> str:
    runs = record.runs_for(list({band_format(name) for name in (keys.precision, *keys.force_amp)}))
    further = keys.steps - len(timed.ranks[0].steps)
    one = timed.ending.seconds + further * (Usage.load(timed.folder).step_seconds or 0)
    seconds = one * math.ceil(runs / max(machine.slots // timed.job.cores, 1))
    length = f"{seconds / 60:.0f} min" if seconds > 100 else f"{math.ceil(seconds / 5) * 5} s"
    return f"A refresh is {runs} runs, and will take about {length} here."


def _seen(run: Run, taken: int) -> list[str]:
    trace = merged(run.ranks)
    held = [tensor for _, tensor in trace.tensors.values() if tensor.group is not None]
    optimizers = " and ".join(model.optimizer_class for model in trace.models if not model.rebuilt) or "An optimizer"
    place = trace.environment.get("gpu") or "the CPU"
    lines = [
        f"{optimizers} took {taken} steps in {run.ending.seconds:.0f} s on {place}, with torch "
        f"{trace.environment.get('torch')}" + (f", on {trace.world} ranks." if trace.world > 1 else "."),
        f"It trains {len(held)} tensors, with {sum(math.prod(tensor.shape) for tensor in held):,} values.",
        f"Its arithmetic ran as {precision.describe_observed_work(trace)}.",
    ]
    lines += [note.text for note in notes_on_overrides(trace)]
    first = trace.steps[0]
    if first.backwards > 1:
        lines.append(f"Each step accumulates {first.backwards} backward passes.")
    lines += [f"The loss scale starts at {scale_text(first.scale)}."] if first.scale else []
    lines += [f"Gradients are clipped at a {clip.kind} of {clip.limit:g}." for clip in first.clips[:1]]
    if trace.metrics:
        lines.append(f"It logs {', '.join(trace.metrics)}.")
    if unasked := sorted({name for name, _ in held_out(run.ranks)}):
        lines.append(f"It evaluates, so these will have bands too: {', '.join(unasked)}.")
    for fall in learning.falls(signals_of(run.ranks, taken)).values():
        doubt = "" if fall.is_clear else ", which is no clear fall: raise `steps:` or shorten the warm-up"
        lines.append(f"The loss goes {fall}{doubt}.")
    lines += [*(finding.message.replace("\n", " ") for finding in file_warnings(run)), *file_notes(run)]
    return list(map(run.job.secrets.hidden_in_prose, lines))


def _quoted(words: str) -> str:
    plain = words[:1].isalpha() and all(x.isalnum() or x in " -_./=" for x in words) and words.lower() != "null"
    return words if plain else json.dumps(words)


def _text(keys: _Keys, seen: list[str]) -> str:
    name, cwd, steps, declared = keys.name, keys.cwd, keys.steps, keys.precision
    command = shlex.join(keys.program.command)
    timeout, writable = keys.program.timeout, ", ".join(map(_quoted, keys.program.writable))
    preload, limit = f"[{', '.join(keys.preload or ())}]", keys.max_loss_gap
    lines = [
        "# A convcheck suite. When it was written, the program did this:",
        *(f"#   {line if line.isprintable() else ascii(line)}" for line in seen),
        f"name: {_quoted(name)}",
        f"steps: {steps}  # optimizer steps, skipped ones included; then the program is stopped",
        None if cwd == "." else f"cwd: {_quoted(cwd)}  # relative to this file",
        None if keys.preload is None else f"preload: {preload}  # imported once for all runs",
        f"timeout: {timeout:g}  # seconds for one run" if timeout else "# timeout: 30 min",
        f"writable: [{writable}]  # writes there are real, and all others are discarded" if writable else None,
        None if limit is None else f"max_loss_gap: {100 * limit:g}%  # the share of the loss that a format may cost",
        "# env: {NAME: value}",
        "",
        "# The reference trains in fp32. Commands are split into words, with no shell.",
        "# {scratch} in a command stands for a folder that starts empty in every run.",
        "reference:",
        f"  command: {_quoted(command)}",
        "  force_fp32: true  # switches mixed precision off from outside; an fp32 flag of your own is better"
        if keys.force_fp32
        else None,
        "",
        "cases:",
        f"  - name: {declared}",
        f"    precision: {declared}  # what must be seen to run: {', '.join(PRECISIONS)}",
        f"    command: {_quoted(command)}",
    ]
    if keys.force_amp:
        lines += [
            "  # Mixed precision, applied from outside. If your program has a flag for it, use that in a `command:`."
        ]
    for forced in keys.force_amp:
        lines += [f"  - name: {forced}", f"    precision: {forced}", "    force_amp: true"]
    return "".join(f"{line}\n" for line in lines if line is not None)
