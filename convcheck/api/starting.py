"""Watches a program for a few steps, and drafts a suite for it."""

from __future__ import annotations

import json
import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from convcheck.baseline import learning
from convcheck.errors import RunError
from convcheck.facts import precision
from convcheck.findings import scale_text
from convcheck.formats import FORMATS, PRECISIONS
from convcheck.judge.files import file_notes, file_warnings
from convcheck.judge.jobs import Jobs, Variation
from convcheck.judge.machine import Machine
from convcheck.judge.notes import overridden
from convcheck.judge.run_errors import problem
from convcheck.judge.runs import Run
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case, SuiteFile
from convcheck.trace.merge import merged
from convcheck.trace.signals import signals_of

WATCH_SECONDS = 120.0


@dataclass(frozen=True)
class Draft:
    seen: list[str]
    suite: str
    """The text of the suite file."""
    ready: bool
    """False if the reference's command needs an edit before it trains in fp32."""


def draft(command: list[str], path: Path, steps: int, machine: Machine, folder: Path) -> Draft:
    case = Case(name="init", command=command, timeout=WATCH_SECONDS)
    suite = Suite(Path("init.yaml"), "", "init", SuiteFile(steps=steps), Case(name="reference"), [case])
    jobs = Jobs(suite, machine, folder)
    run = jobs.run(case)
    taken = len(run.ranks[0].steps) if run.ranks else 0
    if (reason := problem(run)) and (taken < 2 or run.ending.status not in ("finished", "timeout") or taken == steps):
        raise RunError(reason)
    seen = _seen(run, taken)
    if run.ending.status == "finished" and taken < steps:
        steps = taken
        seen.append(f"It ended by itself after {taken} steps, so the suite has that many.")
    declared = precision.declarable(run.ranks)
    forced, ready = FORMATS[declared].is_half or declared == "fp8", True
    if forced:
        ranks = jobs.rerun("fp32", case, Variation(steps=2, force_fp32=True)).ranks
        ready = bool(ranks and ranks[0].records) and precision.is_really_fp32(ranks)
        seen.append(
            "The reference is the same command, with mixed precision switched off from outside."
            if ready
            else "It cannot be switched to fp32 from outside, so the reference needs a command that trains in fp32."
        )
    name = (path.absolute().parent.name if path.stem == "convcheck" else "") or path.stem
    cwd = os.path.relpath(Path.cwd(), path.absolute().parent)
    return Draft(seen, _text(name, shlex.join(command), cwd, steps, declared, forced and ready, seen), ready)


def _seen(run: Run, taken: int) -> list[str]:
    trace = merged(run.ranks)
    held = [tensor for _, tensor in trace.tensors.values() if tensor.group is not None]
    optimizers = " and ".join(model.optimizer_class for model in trace.models if not model.rebuilt) or "An optimizer"
    place = trace.environment.get("gpu") or "the CPU"
    lines = [
        f"{optimizers} took {taken} steps in {run.ending.seconds:.0f} s on {place}, with torch "
        f"{trace.environment.get('torch')}" + (f", on {trace.world} ranks." if trace.world > 1 else "."),
        f"It trains {len(held)} tensors, with {sum(math.prod(tensor.shape) for tensor in held):,} values.",
        f"Its arithmetic ran as {precision.what_was_seen(trace)}.",
    ]
    lines += [note.text for note in overridden(trace)]
    first = trace.steps[0]
    if first.backwards > 1:
        lines.append(f"Each step accumulates {first.backwards} backward passes.")
    lines += [f"The loss scale starts at {scale_text(first.scale)}."] if first.scale else []
    lines += [f"Gradients are clipped at a {clip.kind} of {clip.limit:g}." for clip in first.clips[:1]]
    if trace.metrics:
        lines.append(f"It logs {', '.join(trace.metrics)}.")
    for fall in learning.falls(signals_of(run.ranks, taken)).values():
        doubt = "" if fall.is_clear else ", which is no clear fall: raise `steps:` or shorten the warm-up"
        lines.append(f"The loss goes {fall}{doubt}.")
    return lines + [finding.message.replace("\n", " ") for finding in file_warnings(run)] + list(file_notes(run))


def _quoted(words: str) -> str:
    plain = words[:1].isalpha() and all(x.isalnum() or x in " -_./=" for x in words) and words.lower() != "null"
    return words if plain else json.dumps(words)


def _text(name: str, command: str, cwd: str, steps: int, declared: str, forced: bool, seen: list[str]) -> str:
    lines = [
        "# A convcheck suite. When it was written, the program did this:",
        *(f"#   {line if line.isprintable() else ascii(line)}" for line in seen),
        f"name: {_quoted(name)}",
        f"steps: {steps}  # optimizer steps, skipped ones included; then the program is stopped",
        None if cwd == "." else f"cwd: {_quoted(cwd)}  # relative to this file",
        "# timeout: 30 min",
        "# env: {NAME: value}",
        "",
        "# The reference trains in fp32. Commands are split into words, with no shell.",
        "# {scratch} in a command stands for a folder that starts empty in every run.",
        "reference:",
        f"  command: {_quoted(command)}",
        "  force_fp32: true  # switches mixed precision off from outside; an fp32 flag of your own is better"
        if forced
        else None,
        "",
        "cases:",
        f"  - name: {declared}",
        f"    precision: {declared}  # what must be seen to run: {', '.join(PRECISIONS)}",
        f"    command: {_quoted(command)}",
    ]
    if declared == "fp32":
        lines += [
            "  # Add a case for each way in which you train, with your own flags:",
            "  # - name: amp",
            "  #   precision: fp16",
            f"  #   command: {_quoted(command + ' --amp')}",
        ]
    return "".join(f"{line}\n" for line in lines if line is not None)
