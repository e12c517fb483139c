"""Made-up runs, for testing checks with no training and no torch.

Take a healthy run, change what the fault would change, and see what the check says:

    from made_up import evidence, healthy, summary

    def test_a_loss_that_is_not_finite():
        run = healthy()
        run.at(7).loss = math.inf
        assert summary(check_non_finite(evidence(run))) == [("non-finite", 7, None, "failure")]

A run is a plain `Trace`, so every field in convcheck/trace/events.py can be set. `evidence` compares it with the
baseline of a healthy fp32 run, or of the `reference` that it is given.
"""

import math
import re
from dataclasses import dataclass, replace

from convcheck.baseline.bands import spreads
from convcheck.baseline.build import without_tensors
from convcheck.baseline.early import sample_early_signals
from convcheck.baseline.model import Baseline
from convcheck.core.causes import CAUSES
from convcheck.core.findings import NotChecked, Shared, Suspect
from convcheck.core.formats import FORMATS, TWIN_FORMATS
from convcheck.judge.evidence import Evidence, Rerun
from convcheck.suite.advice import without_suite_advice
from convcheck.trace import events
from convcheck.trace.reader import Trace
from convcheck.trace.signals import signals_of

SHAPES = {"first.weight": [256, 16], "first.bias": [256], "head.weight": [256, 256], "head.bias": [256]}
TENSORS = list(SHAPES)
RUNNING_MEAN = "norm.running_mean"
INPUTS = "float[16]"
ENVIRONMENT = {"torch": "2.11.0", "device": "cpu"}
SUITE_ONLY = ("no-bands", "unexpected-pass")
"""The causes that need a suite key, and that `check` therefore never reports."""
SPREAD = 0.005
"""The twins' relative standard deviation in every signal."""


@dataclass
class Run(Trace):
    """A trace, with shortcuts for changing it."""

    precision: str = "fp32"

    def at(self, step):
        return self.steps[step - 1]

    def since(self, step):
        return self.steps[step - 1 :]

    def tensor(self, name):
        return self.tensors[name][1]

    def multiply(self, part, factor, since=1, until=math.inf, only=None):
        """Multiply the "loss", or the norms of the "gradients", "updates", "weights" or "buffers" named in `only`."""
        for record in (x for x in self.records if since <= x.step <= until):
            if part == "loss":
                record.loss *= factor
            else:
                norms = getattr(record, part)
                norms.update({name: norm * factor for name, norm in norms.items() if only is None or name in only})
        return self

    def turn(self, part, distance, since=1, only=None, way=1):
        """Shift the "gradient" or "update" direction of the tensors in `only` by `way * distance`. `way` is 1 or -1."""
        for record in (x for x in self.records if x.step >= since):
            table = getattr(record, f"{part}_directions")
            table.update({k: [x + way * distance for x in v] for k, v in table.items() if only is None or k in only})
        return self

    def with_probes(self, *probes):
        """Replace the healthy probe events of the same kinds with these."""
        self.probes = [x for x in self.probes if type(x) not in map(type, probes)] + list(probes)
        return self


def healthy(precision="fp32", steps=20, skipped=(), batch_norm=False):
    """Return a run whose loss falls from 2, with lr 0.01 and 64 samples a step. It logs `held_out_loss` every 5 steps.

    In fp16 it has a GradScaler, which starts at 1024 and halves the scale after each step in `skipped`.
    """
    tensors = {
        name: events.Tensor(shape=list(shape), dtype="float32", gradient=True, group=0, start=[100.0, 3.0 * index])
        for index, (name, shape) in enumerate(SHAPES.items())
    }
    buffers = {RUNNING_MEAN: "float32"} if batch_norm else {}
    model = events.Model(
        optimizer=0, optimizer_class="AdamW", step=1, environment=dict(ENVIRONMENT), tensors=tensors, buffers=buffers
    )
    run = Run(precision=precision, models=[model], stop="done")
    run.records = [_step(step, precision, step in skipped, buffers) for step in range(1, steps + 1)]
    for count, record in enumerate(run.applied):
        sizes = {"step": float(count), "exp_avg": 0.1} if count else {}
        record.state = events.OptimizerState(tensors=len(TENSORS) if count else 0, sizes=sizes)
        if count < events.DIRECTION_STEPS:
            record.gradient_directions = {name: [1.0, -1.0] * 8 for name in TENSORS}
            record.update_directions = {name: [1.0, -1.0] * 8 for name in TENSORS}
        if count < events.WEIGHT_CHANGE_STEPS:
            record.travel = {name: 0.05 * math.sqrt(math.prod(shape)) for name, shape in SHAPES.items()}
    run.records[-1].digests = {"weights": "healthy"}
    run.metrics = {"held_out_loss": {step: 2.2 * 0.95**step for step in range(5, steps + 1, 5)}}
    run.probes = [events.Modules(step=1, modules=[compared()])]
    if FORMATS[precision].needs_scale:
        run.probes.append(headroom())
        scale, clean = 1024.0, 0
        for record in run.records:
            record.scale = scale
            record.scaler = events.Scaler(growth=2.0, backoff=0.5, interval=2000, clean_steps=clean)
            scale, clean = (scale / 2, 0) if record.skipped else (scale, clean + 1)
    return run


def _step(step, precision, skipped, buffers):
    return events.Step(
        step=step,
        skipped=skipped,
        backwards=1,
        loss=2 * 0.95 ** (step - 1),
        groups=[{"lr": 0.01, "weight_decay": 0.1, "betas": [0.9, 0.999]}],
        compute={FORMATS[precision].dtype: 1e6},
        data={INPUTS: events.Inputs(rows=64, sketch=[1024.0, float(step)])},
        gradients=dict.fromkeys(TENSORS, math.inf if skipped else 0.5),
        updates=dict.fromkeys(TENSORS, 0.0 if skipped else 0.05),
        weights=dict.fromkeys(TENSORS, 10.0),
        buffers=dict.fromkeys(buffers, 1 + step / 10),
    )


def healthy_ranks(world=2, **options):
    """Return the ranks of a data-parallel run that, once merged, is `healthy(**options)`."""
    ranks = [replace(healthy(**options), rank=rank, world=world, data_group=rank) for rank in range(world)]
    for run in ranks:
        off_centre = run.rank - (world - 1) / 2
        for record in run.records:
            record.loss += off_centre / 100
            record.data = {
                INPUTS: events.Inputs(rows=64 // world, sketch=[1024 / world, record.step / world + off_centre])
            }
            record.compute = {dtype: work / world for dtype, work in record.compute.items()}
    return ranks


def shard(run, name, part):
    """Make this rank hold only one shard of the tensor. Ranks with the same `part` hold the same shard."""
    run.tensor(name).placement, run.tensor(name).part = "sharded", part
    return run


def compared(name="head", **errors):
    """Return one module's result in the module probe. The module agrees with its fp32 copy, except for `errors`."""
    return events.Compared(**{"name": name, "type": "Linear", "compiled": False, "output": 0.0, **errors})


def headroom(step=1, tensors=None, **fields):
    """Return a result of the headroom probe. By default, scales from 1/16 to 16 times the run's scale are safe."""
    safe = {"overflows": False, "lowest": -4, "highest": 4}
    return events.Headroom(step=step, tensors=tensors or {}, **safe | fields)


def origin(step, **fields):
    """Return the origin of a non-finite value. By default, it is an overflow in the forward pass of `head`."""
    place = {"phase": "forward", "module": "head", "operator": "aten.exp", "source": "train.py:12"}
    value = {"value": "inf", "dtype": "float16", "from_finite": True, "overflow": True}
    return events.Origin(step=step, **place | value | fields)


def away(deviations):
    """Return the factor that moves a signal by this many of the twins' standard deviations."""
    return math.exp(deviations * SPREAD)


def baseline(reference=None, spread=SPREAD):
    """Return a baseline whose two twins lie one standard deviation, `spread`, above and below the reference."""
    reference = reference or healthy()
    signals = signals_of([reference], len(reference.steps))
    twins = [{name: x * math.exp(side * spread) for name, x in signals.items()} for side in (1, -1)]
    records = list(map(without_tensors, reference.records))
    early = {
        name: replace(x, spreads={kind: [spread] * len(x.steps) for kind in TWIN_FORMATS})
        for name, x in sample_early_signals(reference, {}).items()
    }
    return Baseline(
        suite="made_up",
        definition={},
        provenance={"commit": "unknown", **reference.environment},
        reference=replace(reference, records=records, metrics={}),
        signals=signals,
        spreads=dict.fromkeys(TWIN_FORMATS, spreads(signals, twins)),
        twins=len(twins),
        early=early,
    )


def rerun(purpose, *ranks, **fields):
    """Return a rerun, for `evidence(run, reruns=[...])`."""
    return Rerun(purpose, list(ranks), **fields)


def evidence(*ranks, reference=None, intended=(), reruns=(), **fields):
    """Return the `Evidence` for a run, or for its ranks. `fields` are its other fields, such as `baseline=None`."""
    first = ranks[0]
    reference = reference or healthy(steps=len(first.steps), batch_norm=bool(first.buffers))
    fields = {"baseline": baseline(reference), "precision": first.precision} | fields
    return Evidence(list(ranks), intended=frozenset(intended), reruns=tuple(reruns), **fields)


def summary(verdicts):
    """Return (cause, step, place, severity) for each finding, and assert that it has a known cause and a remedy.

    The remedy must also be of use under `check`, which has no suite.

    A suspect's severity is "suspect", or "silent suspect" if it would not even warn. A fault that the reference
    also has is "shared". A check that did not run gives (check, "not checked"), or (check, "due") if it was due.
    """
    rows = []
    for verdict in verdicts:
        if isinstance(verdict, NotChecked):
            rows.append((verdict.check, "due" if verdict.due else "not checked"))
            continue
        if isinstance(verdict, Suspect):
            finding, severity = verdict.finding, "suspect" if verdict.warn else "silent suspect"
        elif isinstance(verdict, Shared):
            finding, severity = verdict.finding, "shared"
        else:
            finding, severity = verdict, verdict.severity
        assert finding.cause in CAUSES, f"{finding.cause} has no row in convcheck/core/causes.py"
        assert finding.remedy, f"{finding.cause} gives no remedy"
        if finding.cause not in SUITE_ONLY:
            for_check = without_suite_advice(finding.remedy)
            assert for_check and not re.search(r"\bsuite\b|refresh|`\w+:", for_check), finding.remedy
        rows.append((finding.cause, finding.step, finding.where, severity))
    return rows


def the_finding(verdicts):
    """Return the only finding among the verdicts."""
    (finding,) = (
        x.finding if isinstance(x, Suspect | Shared) else x for x in verdicts if not isinstance(x, NotChecked)
    )
    return finding
