"""The ways in which a run is made to differ from what the program would do by itself."""

from __future__ import annotations

from convcheck.core.formats import FORMATS
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.interventions.eager import Eager
from convcheck.observe.interventions.forced_amp import ForcedAutocast
from convcheck.observe.interventions.forced_fp32 import ForcedFp32
from convcheck.observe.interventions.forced_scaling import ForcedScaling
from convcheck.observe.interventions.fp8_twin import Fp8Twin
from convcheck.observe.interventions.plant import Plant
from convcheck.observe.interventions.replay import Replay
from convcheck.observe.interventions.twin_weights import CompiledTwin, Fp32Twin, WeightsOnGrid
from convcheck.observe.numerics.kernels import Kernels
from convcheck.trace.watch import Watch


def wanted(watch: Watch, kernels: Kernels) -> list[Intervention]:
    asked, twin = watch.interventions, watch.numerics.twin
    candidates = [
        Plant(asked.plant) if asked.plant else None,
        Replay(asked.replay) if asked.replay else None,
        Eager() if asked.eager else None,
        ForcedFp32(asked.after_set_up) if asked.force_fp32 else None,
        ForcedAutocast(asked.force_amp) if asked.force_amp else None,
        ForcedScaling() if asked.force_amp and FORMATS[asked.force_amp].needs_scale else None,
        CompiledTwin(kernels.twin) if kernels.twin else None,
        Fp32Twin(kernels.twin, twin.until) if twin and twin.until and kernels.twin else None,
        WeightsOnGrid(twin.format) if twin and twin.on_grid else None,
        Fp8Twin(kernels.twin, twin.fp8) if twin and twin.fp8 and kernels.twin else None,
    ]
    return [intervention for intervention in candidates if intervention]
