"""Probes are experiments that run inside a training step, and write what they measure to the trace.

A probe compares values within one step, so divergence between runs does not affect it. It only measures: a check in
`judge/checks/` decides what the measurement means. Start with `base.py`, which shows a complete probe.

To add a probe, write a subclass of `Probe` in a new file in this folder, and list it in `PROBES` below.
"""

from __future__ import annotations

from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.probes.double_softmax import DoubleSoftmaxProbe
from convcheck.observe.probes.flow import FlowProbe
from convcheck.observe.probes.fp32_modules import Fp32ModulesProbe
from convcheck.observe.probes.headroom import HeadroomProbe
from convcheck.observe.probes.module_comparison import ModuleComparisonProbe
from convcheck.observe.probes.non_finite_origin import NonFiniteOriginProbe
from convcheck.observe.probes.persistent_tensors import MasterWeightsProbe, StoredDtypesProbe
from convcheck.observe.probes.random_draws import RandomForwardProbe, RankNoiseProbe
from convcheck.observe.probes.repeated_shuffles import RepeatedShufflesProbe
from convcheck.observe.probes.uncleared_gradients import UnclearedGradientsProbe
from convcheck.observe.probes.unseen_compute import OpaqueKernelsProbe, TensorDtypesProbe
from convcheck.trace.run_plan import RunPlan

PROBES: tuple[type[Probe], ...] = (
    DoubleSoftmaxProbe,
    RandomForwardProbe,
    HeadroomProbe,  # before the probes that hook autograd nodes, so that its extra backward passes do not call them
    StoredDtypesProbe,
    MasterWeightsProbe,
    ModuleComparisonProbe,
    RankNoiseProbe,
    OpaqueKernelsProbe,
    TensorDtypesProbe,
    Fp32ModulesProbe,
    NonFiniteOriginProbe,
    FlowProbe,
    RepeatedShufflesProbe,
    UnclearedGradientsProbe,
)


def create_probes(run_plan: RunPlan, emit: Emit) -> list[Probe]:
    return [probe_class(run_plan, emit) for probe_class in PROBES]
