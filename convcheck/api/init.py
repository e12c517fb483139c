"""`convcheck init`: observes a training command for a few steps, and writes a suite for it."""

from __future__ import annotations

import json
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convcheck.api import output
from convcheck.api.first_look import (
    Program,
    open_machine_without_suite,
    parse_precisions,
    prepare_first_look,
    reveal_compiled_fp8,
    take_first_look,
)
from convcheck.api.reference_trial import explain_failed_forcing, find_refusal, has_level_loss
from convcheck.baseline import learning
from convcheck.core.errors import RunError, UsageError
from convcheck.core.findings import scale_text
from convcheck.core.formats import PRECISIONS, band_format
from convcheck.judge import record
from convcheck.judge.checks import precision
from convcheck.judge.notes import notes_on_overrides
from convcheck.judge.progress import Progress
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine, Placement
from convcheck.runner.run_errors import file_notes, file_warnings, find_run_error
from convcheck.trace.events import BY_HAND
from convcheck.trace.held_out import held_out
from convcheck.trace.merge import merged
from convcheck.trace.signals import signals_of
from convcheck.trace.usage import Usage

FIRST_RUN_TIMEOUT = 120.0
"""The default time limit for the run that `init` observes, in seconds. Its other runs take no more steps."""
_LAUNCHES = 3
"""The first look, the test of a forked run, and the reference."""


@dataclass(frozen=True)
class Draft:
    """The keys of a new suite, and what was observed to choose them."""

    program: Program
    observations: list[str]
    steps: int
    precision: str
    forced_precisions: list[str]
    preload: list[str] | None
    force_fp32: bool
    has_reference: bool = True
    must_learn: bool = True
    refusal: str | None = None
    """Why a refresh would refuse the reference as it is."""
    refresh_estimate: str = ""


def init_suite(
    program: Program, path: Path, steps: int, precisions: Sequence[str], device: str, out: Path, progress: Progress
) -> Draft:
    forced = parse_precisions(precisions)
    with (
        open_machine_without_suite(Placement(device), progress) as machine,
        output.claim_folder(out / "init") as folder,
    ):
        draft = _draft_suite(program, steps, forced, machine, folder, progress)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as stream:
            stream.write(render_suite(draft, path))
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    return draft


def list_suite_commands(path: Path, device: str, has_reference: bool) -> list[str]:
    """List the commands that lead from a new suite to its first verdict."""
    arguments = shlex.join([str(path), *([] if device == "auto" else ["--device", device])])
    refresh = [f"convcheck baseline refresh {arguments}"] if has_reference else []
    return [*refresh, f"convcheck run {arguments}"]


def _draft_suite(
    program: Program, steps: int, precisions: list[str], machine: Machine, folder: Path, progress: Progress
) -> Draft:
    limited = replace(program, timeout=program.timeout or FIRST_RUN_TIMEOUT)
    jobs = prepare_first_look(limited, steps, machine, folder, progress)
    jobs.announce(_LAUNCHES)
    look = take_first_look(jobs)
    if look.run.ending.status not in ("finished", "timeout") and (reason := find_run_error(look.run)):
        raise RunError(reason)
    preload, cases = look.find_preload(), look.jobs.suite.cases
    jobs = replace(look.jobs, suite=program.make_suite(look.steps_taken, cases, preload=preload))
    seen = replace(look, run=reveal_compiled_fp8(jobs, cases[0], look.run))
    forced = seen.choose_forced_precisions(precisions, bool(program.reference))
    observations = _describe_run(look.run, look.steps_taken)
    if seen.precision != look.precision:
        observations.append("Some of its matmuls emulate fp8, so the case declares that precision.")
    if look.run.ending.status == "finished" and look.steps_taken < steps:
        steps = look.steps_taken
        observations.append(f"The program finished after {steps} steps, so the suite has that many.")
    if noise := look.noise:
        observations.append(f"Two identical runs differ {noise}. The bands will include that noise.")
    trial = program.make_suite(look.steps_taken, cases, seen.needs_forced_fp32, preload)
    jobs = replace(jobs, suite=trial)
    reference = jobs.reference()
    if seen.precision == "fp8":
        reference = reveal_compiled_fp8(jobs, trial.reference, reference)
    draft = Draft(program, observations, steps, seen.precision, forced, preload, trial.forces_fp32)
    if trial.forces_fp32 and (why := explain_failed_forcing(reference, look.run)):
        machine.notice(why := trial.secrets.hidden_in_prose(why))
        observations.append(f"The suite has no reference. {machine.reword(why.splitlines()[0])}")
        return replace(draft, has_reference=False, refresh_estimate="It needs no baseline.")
    if error := find_run_error(reference):
        raise RunError(f"The reference did not finish. {error}")
    if trial.forces_fp32:
        observations.append("The reference is the same command, with mixed precision switched off by convcheck.")
    elif program.reference:
        observations.append(f"The reference ran as {precision.describe_observed_work(merged(reference.ranks))}.")
    refusal = find_refusal(reference)
    return replace(
        draft,
        must_learn=not has_level_loss(reference),
        refusal=refusal and trial.secrets.hidden_in_prose(refusal),
        refresh_estimate=_estimate_refresh(steps, [seen.precision, *forced], reference, machine),
    )


def _estimate_refresh(steps: int, precisions: list[str], timed: Run, machine: Machine) -> str:
    runs = record.runs_for(list({band_format(name, precision.infer_precision(timed.ranks)) for name in precisions}))
    remaining_steps = steps - len(timed.ranks[0].steps)
    one_run = timed.ending.seconds + remaining_steps * (Usage.load(timed.folder).step_seconds or 0)
    seconds = one_run * math.ceil(runs / max(machine.slots // timed.job.cores, 1))
    duration = f"{seconds / 60:.0f} min" if seconds > 100 else f"{math.ceil(seconds / 5) * 5} s"
    return f"Recording its baseline takes {runs} runs, about {duration} on this machine."


def _describe_run(run: Run, steps: int) -> list[str]:
    trace = merged(run.ranks)
    trained = [tensor for _, tensor in trace.tensors.values() if tensor.group is not None]
    optimizers = " and ".join(model.optimizer_class for model in trace.models if not model.rebuilt) or "An optimizer"
    optimizers = optimizers.replace(BY_HAND, "A hand-written update")
    device = trace.environment.get("gpu") or "the CPU"
    ranks = f", on {trace.world} ranks" if trace.world > 1 else ""
    lines = [
        f"{optimizers} took {steps} steps in {run.ending.seconds:.0f} s on {device}, with torch "
        f"{trace.environment.get('torch')}{ranks}.",
        f"The program trains {sum(math.prod(x.shape) for x in trained):,} parameters in {len(trained)} tensors.",
        f"Its arithmetic ran as {precision.describe_observed_work(trace)}.",
        *(note.text for note in notes_on_overrides(trace)),
    ]
    first = trace.steps[0]
    if first.backwards > 1:
        lines.append(f"Each step accumulates {first.backwards} backward passes.")
    if first.scale:
        lines.append(f"The loss scale starts at {scale_text(first.scale)}.")
    if first.clips:
        lines.append(f"Gradients are clipped to a {first.clips[0].kind} of {first.clips[0].limit:g}.")
    if trace.metrics:
        lines.append(f"The program logs {', '.join(trace.metrics)}.")
    if evaluations := sorted({name for name, _ in held_out(run.ranks)}):
        lines.append(f"These evaluation losses will also be compared with the reference's: {', '.join(evaluations)}.")
    if is_resumed := learning.is_resumed(trace):
        lines.append("The optimizer's state comes from a checkpoint, so the loss need not fall.")
    for fall in learning.falls(signals_of(run.ranks, steps)).values():
        doubt = ", which is not a clear decrease. Unless it has converged, raise `steps:` or shorten the warm-up"
        lines.append(f"The loss goes {fall}{'' if fall.is_clear or is_resumed else doubt}.")
    lines += [finding.message.replace("\n", " ") for finding in file_warnings(run)]
    lines += file_notes(run)
    return [run.job.secrets.hidden_in_prose(line) for line in lines]


def render_suite(draft: Draft, path: Path) -> str:
    """Return the text of the suite file. A YAML dumper is not used, because the text has comments on its keys."""
    program, folder = draft.program, path.absolute().parent
    name = (folder.name if path.stem == "convcheck" else "") or path.stem
    lines = [
        "# A convcheck suite. `convcheck init` observed this when it wrote the file:",
        *(f"#   {line if line.isprintable() else ascii(line)}" for line in draft.observations),
        f"name: {_quote(name)}",
        f"steps: {draft.steps}  # the program is stopped after this many optimizer steps, skipped ones included",
    ]
    if (cwd := os.path.relpath(Path.cwd(), folder)) != ".":
        lines.append(f"cwd: {_quote(cwd)}  # the working folder, relative to this file")
    if draft.preload is not None:
        lines.append(f"preload: [{', '.join(draft.preload)}]  # torch and these modules are imported once for all runs")
    lines.append(f"timeout: {program.timeout:g}  # seconds for one run" if program.timeout else "# timeout: 30 min")
    if program.writable:
        paths = ", ".join(map(_quote, program.writable))
        lines.append(f"writable: [{paths}]  # writes to these paths are kept; all other writes are discarded")
    if program.max_loss_gap is not None:
        lines.append(f"max_loss_gap: {100 * program.max_loss_gap:g}%  # how much higher than in fp32 the loss may be")
    if not draft.must_learn:
        lines.append("must_learn: false  # the loss does not clearly fall; remove this line if it should")
    lines += ["# env: {NAME: value}", "", *_render_reference(draft), "", "cases:"]
    process = [f"    command: {_quote(shlex.join(program.command))}"]
    if program.gpus:
        process.append(f"    gpus: {program.gpus}")
    # These keys are about half precision, so the plain case of an fp32 command does not get them.
    known = {"keep_fp32": program.keep_fp32, "accept": program.accept}
    places = [f"    {key}: [{', '.join(map(_quote, values))}]" for key, values in known.items() if values]
    lines += [
        f"  - name: {draft.precision}",
        f"    precision: {draft.precision}  # the precision that the command must train in: {', '.join(PRECISIONS)}",
        *process,
        *(() if draft.forced_precisions else places),
    ]
    if draft.forced_precisions:
        lines.append(
            "  # force_amp runs an fp32 command under autocast. If your program has a flag for mixed precision,"
        )
        lines.append("  # add that flag to the command instead.")
    for forced in draft.forced_precisions:
        lines += [f"  - name: {forced}", f"    precision: {forced}", "    force_amp: true", *process, *places]
    return "\n".join(lines) + "\n"


def _render_reference(draft: Draft) -> list[str]:
    program = draft.program
    lines = [
        "# The reference is the run that every case is compared with. Commands run without a shell.",
        "# {scratch} in a command stands for a folder that starts empty in every run.",
    ]
    if not draft.has_reference:
        return [
            *lines,
            "# With none, only the checks that need no reference run. If the program has an fp32 mode of its own,",
            "# replace none by an indented `command:` that selects it, and record a baseline.",
            "reference: none",
        ]
    lines += ["reference:", f"  command: {_quote(shlex.join(program.reference or program.command))}"]
    if draft.force_fp32:
        lines.append("  force_fp32: true  # switches mixed precision off; prefer your program's own fp32 flag, if any")
    if program.reference:
        lines.append(
            "  compare_in_fp32: true  # also compares the first steps of both in fp32, where small changes show"
        )
    if program.gpus:
        lines.append(f"  gpus: {program.gpus}")
    return lines


def _quote(text: str) -> str:
    """Quote a YAML string unless it is safe without quotes."""
    is_plain = text[:1].isalpha() and all(x.isalnum() or x in " -_./=" for x in text) and text.lower() != "null"
    return text if is_plain else json.dumps(text)
