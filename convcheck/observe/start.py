"""Applies a run's numerics settings to this process, and assembles the observer with its listeners."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path

import torch

from convcheck.core.formats import FORMATS
from convcheck.observe import patches, private, probes
from convcheck.observe.integrations import flash_attn
from convcheck.observe.integrations.held_out import HeldOutLoss
from convcheck.observe.interventions import create_interventions
from convcheck.observe.interventions.forced_amp import AutocastIfFp32
from convcheck.observe.interventions.forced_fp32 import NoCasts
from convcheck.observe.interventions.fork_template import ForkTemplate
from convcheck.observe.interventions.kept_fp32 import KeptFp32
from convcheck.observe.interventions.trials import Trials
from convcheck.observe.listener import Listener
from convcheck.observe.numerics import tf32
from convcheck.observe.numerics.determinism import make_repeatable
from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.numerics.memory import reuse_freed_memory
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.observer import Observer
from convcheck.observe.probes.base import Emit
from convcheck.observe.probes.next_step_origin import NextStepOriginProbe
from convcheck.observe.probes.skipped_loss_origin import SkippedLossOriginProbe
from convcheck.observe.probes.survey import SurveyProbe
from convcheck.observe.recording.environment import RunNotes
from convcheck.observe.recording.trace_file import TraceFile
from convcheck.observe.run_length import RunLength
from convcheck.observe.shadow.step import start_shadow_step
from convcheck.observe.wrapping import entry_point
from convcheck.trace import calls
from convcheck.trace.run_plan import RUN_VARIABLE, Numerics, RunPlan


@entry_point
def start() -> None:
    """Start observing. This is called after torch is imported, and before the program uses it."""
    folder = Path(os.environ[RUN_VARIABLE])
    run_plan = RunPlan.load(folder)
    _exit_if_torch_is_unsupported(run_plan)
    kernels = apply_numerics(run_plan.numerics)
    kernels.adds_fp32_attention = run_plan.interventions.force_fp32
    interventions = create_interventions(run_plan, kernels)
    observer = Observer(run_plan, TraceFile(folder), RunNotes(kernels), interventions)
    kernels.on_work = observer.log_compute
    if precision := run_plan.interventions.force_amp_if_fp32:
        autocast = AutocastIfFp32(precision, observer.note)
        interventions += [autocast, autocast.scaling] if FORMATS[precision].needs_scale else [autocast]
    if run_plan.interventions.settings.no_casts:
        interventions.insert(0, NoCasts(observer.emit))  # its hook must see a model's inputs first
    emit_shadow: Emit = observer.emit
    if search := run_plan.interventions.search:
        interventions.append(trials := Trials(search, observer))
        emit_shadow = trials.read_shadow
    elif places := run_plan.interventions.keep_fp32:
        interventions.append(KeptFp32(places, observer.emit))
    if kernels.twin and (indices := run_plan.interventions.forked_twins):
        interventions.append(ForkTemplate(kernels.twin, observer.trace, indices))
    observer.add_listeners(
        *probes.create_probes(run_plan, observer.emit),
        *start_shadow_step(run_plan, emit_shadow),
        *([SurveyProbe(run_plan, observer.emit)] if run_plan.probes.survey else []),
        *(_trace_without_reruns(observer) if run_plan.probes.traces_next_step else []),
        *([RunLength(observer)] if run_plan.length else []),
        HeldOutLoss(observer),
        *interventions,
    )
    patches.install(observer)
    flash_attn.install(run_plan.interventions.force_fp32)
    for intervention in interventions:
        intervention.install()
    calls.listen(observer)
    # A forked rank must rebuild torch's thread pool. Otherwise two of its threads race to do so, and one aborts.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))
    atexit.register(observer.at_exit)


def _trace_without_reruns(observer: Observer) -> list[Listener]:
    return [
        SkippedLossOriginProbe(observer.run_plan, observer.emit, observer.stop_as_lost),
        NextStepOriginProbe(observer.run_plan, observer.emit, observer.tracker),
    ]


def apply_numerics(numerics: Numerics) -> Kernels:
    """Set seeds, determinism and TF32. The kernels stay intercepted for as long as the result is alive."""
    reuse_freed_memory()
    make_repeatable(numerics.seed)
    tf32.keep_cudnn_flag_readable()
    tf32.set_tf32(numerics.tf32 == "on")
    if numerics.tf32 != "on":
        tf32.switch_off_in_triton(overrule=numerics.tf32 == "never")
    twin = Twin(numerics.twin.format, numerics.twin.index, numerics.twin.recasts) if numerics.twin else None
    return Kernels(
        numerics.native_half, twin, forbid_tf32=numerics.tf32 == "never", deterministic=numerics.deterministic
    )


def _exit_if_torch_is_unsupported(run_plan: RunPlan) -> None:
    if torch.__version__ < "2.11":
        sys.exit(f"convcheck needs torch 2.11 or later, and {sys.executable} has torch {torch.__version__}.")
    required = {"observer": "observe training"}
    if run_plan.numerics.twin:
        required |= {"kernels": "record a baseline", "twins": "record a baseline"}
    if forced := run_plan.interventions.force_amp or run_plan.interventions.force_amp_if_fp32:
        required |= {"forced autocast": "force mixed precision"}
    if forced == "fp16":
        required |= {"forced scaling": "force fp16"}
    if run_plan.interventions.keep_fp32 or run_plan.interventions.search:
        required |= {"kept places": "keep a place in fp32"}
    for feature, task in required.items():
        if reason := private.explain_missing(feature):
            sys.exit(f"convcheck cannot {task} under torch {torch.__version__}: {reason}. Use an earlier torch.")
