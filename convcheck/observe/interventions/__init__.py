"""Listeners that change a run on purpose, so that an unmodified program can serve in an experiment.

Start with `base.py`, which lists what an intervention can change. To add one, subclass `Intervention`, add a field
to `Interventions` in `convcheck/trace/run_plan.py`, and create the subclass in `create_interventions` below. Only
those that write to the trace, such as `KeptFp32`, are created in `observe/start.py`.
"""

from __future__ import annotations

from convcheck.core.formats import FORMATS
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.interventions.eager import Eager
from convcheck.observe.interventions.exact_modules import ExactModules
from convcheck.observe.interventions.forced_amp import ForcedAutocast
from convcheck.observe.interventions.forced_fp32 import ForcedFp32
from convcheck.observe.interventions.forced_scaling import ForcedScaling
from convcheck.observe.interventions.fp8_twin import Fp8Twin
from convcheck.observe.interventions.plant import Plant
from convcheck.observe.interventions.replay import Replay
from convcheck.observe.interventions.settings import Bf16Autocast, InitialScale
from convcheck.observe.interventions.twin_variants import (
    CompiledTwin,
    ExactSetUp,
    Fp32Twin,
    OtherDraws,
    OtherWeights,
    WeightsOnGrid,
)
from convcheck.observe.numerics.kernels import Kernels
from convcheck.trace.run_plan import RunPlan


def create_interventions(run_plan: RunPlan, kernels: Kernels) -> list[Intervention]:
    requested, settings, twin = run_plan.interventions, run_plan.interventions.settings, run_plan.numerics.twin
    needs_scaler = settings.loss_scale or (requested.force_amp and FORMATS[requested.force_amp].needs_scale)
    # These twins model a case whose rounding changes its data. Such a case may also prepare them in half precision.
    varies_data = twin and (twin.other_weights or twin.other_draws)
    candidates = [
        Plant(requested.plant) if requested.plant else None,
        Replay(requested.replay) if requested.replay else None,
        Eager(requested.keep_checkpointing) if requested.eager else None,
        ForcedFp32(requested.after_set_up) if requested.force_fp32 else None,
        ForcedAutocast(requested.force_amp, requested.amp_until_backward) if requested.force_amp else None,
        ForcedScaling(settings.loss_scale) if needs_scaler else None,
        InitialScale(settings.loss_scale) if settings.loss_scale else None,
        Bf16Autocast() if settings.bf16_autocast else None,
        ExactSetUp(kernels.twin) if kernels.twin and not varies_data else None,
        CompiledTwin(kernels.twin) if kernels.twin else None,
        Fp32Twin(kernels.twin, twin.until) if twin and twin.until and kernels.twin else None,
        ExactModules(kernels.twin, twin.exact) if twin and twin.exact and kernels.twin else None,
        WeightsOnGrid(twin.format) if twin and twin.on_grid else None,
        OtherWeights() if twin and twin.other_weights else None,
        OtherDraws(twin.index) if twin and twin.other_draws else None,
        Fp8Twin(kernels.twin, twin.fp8) if twin and twin.fp8 and kernels.twin else None,
    ]
    return [intervention for intervention in candidates if intervention]
