"""Reads and validates a run's trace files, and collects each rank's events in a `Trace`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from convcheck.core.errors import RunError, describe_damage
from convcheck.trace import events
from convcheck.trace.events import Event, Model, ProbeEvent, Refusal, Step, Tensor
from convcheck.trace.writer import FORMAT

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.")
Kind = TypeVar("Kind")


@dataclass
class Trace:
    """The record of one rank, or of all ranks once they are merged."""

    rank: int = 0
    world: int = 1
    data_group: int = 0
    models: list[Model] = field(default_factory=list)
    records: list[Step] = field(default_factory=list)
    """The steps of every optimizer."""
    metrics: dict[str, dict[int, float]] = field(default_factory=dict)
    probes: list[ProbeEvent] = field(default_factory=list)
    drew_random: bool = False
    resumed_after: list[int] = field(default_factory=list)
    events: int = 0
    stop: str | None = None
    unreadable: str | None = None
    """What the observer could not read, if that is why it stopped the run."""
    unjudged: list[str] = field(default_factory=list)
    """The models and processes that would have trained after the last judged step."""
    refusal: Refusal | None = None

    @property
    def steps(self) -> list[Step]:
        """The steps of the first optimizer."""
        return [record for record in self.records if record.optimizer == 0]

    @property
    def applied(self) -> list[Step]:
        return [step for step in self.steps if not step.skipped]

    @property
    def environment(self) -> dict[str, str]:
        return self.models[0].environment if self.models else {}

    @property
    def notes(self) -> dict[str, int | str]:
        return self.records[-1].notes if self.records else {}

    @property
    def first_step_in_format(self) -> int:
        """A quick check forces mixed precision only once it has seen that the first step has none."""
        return int(self.notes.get(events.FORCED_FROM_STEP, 1))

    @property
    def is_meant_to_compile(self) -> bool:
        """Whether the program has compiled code, or would have if convcheck had not switched torch.compile off."""
        return bool(self.notes.get("graphs") or self.notes.get(events.COMPILE_OFF))

    @property
    def has_manual_updates(self) -> bool:
        """Whether the program updates its weights itself, with no optimizer."""
        return any(model.optimizer_class == events.BY_HAND for model in self.models)

    @property
    def kernels(self) -> dict[str, str]:
        """The kernels that torch picked among several. Reports list them with the environment."""
        return {"attention": str(self.notes["attention"])} if "attention" in self.notes else {}

    @property
    def tensors(self) -> dict[str, tuple[int, Tensor]]:
        """Each tensor's optimizer index and earliest record, preferring an optimizer that holds the tensor."""
        found: dict[str, tuple[int, Tensor]] = {}
        for model in self.models:
            for name, tensor in model.tensors.items():
                if name not in found or (found[name][1].group is None and tensor.group is not None):
                    found[name] = (model.optimizer, tensor)
        return found

    @property
    def sizes(self) -> dict[str, int]:
        """The number of elements in each tensor. An empty tensor counts as one, so that a size can be a divisor."""
        return {name: max(math.prod(tensor.shape), 1) for name, (_, tensor) in self.tensors.items()}

    @property
    def parts(self) -> dict[str, str]:
        """The name of this rank's shard, for each tensor that it measured only in part."""
        return {name: tensor.part for name, (_, tensor) in self.tensors.items() if tensor.part}

    @property
    def sharded(self) -> set[str]:
        """The tensors that are sharded in the model itself, and not only in the optimizer."""
        return {name for name, (_, tensor) in self.tensors.items() if tensor.placement == "sharded"}

    @property
    def buffers(self) -> dict[str, str]:
        return {name: dtype for model in reversed(self.models) for name, dtype in model.buffers.items()}

    def probed(self, kind: type[Kind]) -> list[Kind]:
        return [probe for probe in self.probes if isinstance(probe, kind)]


def read_run(folder: Path) -> list[Trace]:
    """Return one trace for each rank that began training, in order of rank."""
    return sorted(map(read_trace, folder.glob("trace-rank*.jsonl")), key=lambda trace: trace.rank)


def read_trace(path: Path) -> Trace:
    trace = Trace()
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if not line.endswith(b"\n"):  # the process was killed in mid-write
                break
            try:
                _add_event(trace, _EVENT.validate_json(_ESCAPE.sub(_without_lone_surrogate, line)), path)
            except ValidationError as invalid:
                raise RunError(f"{path}:{number}: the trace is damaged: {describe_damage(invalid)}.") from None
    for record in trace.records:
        # The observer divides out a GradScaler's scale. A hand-written scaler may report its scale too late for that.
        if record.scale and record.scaler is None and record.loss is not None:
            record.loss /= record.scale
    return trace


def _without_lone_surrogate(escape: re.Match[bytes]) -> bytes:
    """Escape a lone surrogate again. Python makes them from non-UTF-8 file names, and pydantic rejects them."""
    return b"\\" + escape[0] if escape[1] else escape[0]


def _add_event(trace: Trace, event: Event, path: Path) -> None:
    trace.events += 1
    match event:
        case events.Start():
            if event.format > FORMAT:
                raise RunError(f"{path} has trace format {event.format}. Upgrade convcheck to read it.")
            if not trace.records:
                trace.rank, trace.world = event.rank, event.world
                trace.data_group = event.rank if event.data_group is None else event.data_group
            elif trace.stop is None:
                trace.resumed_after.append(event.step)
        case events.Model():
            trace.models.append(event)
            trace.data_group = min(event.model_parallel, default=trace.data_group)
            if event.rebuilt and event.optimizer == 0:
                trace.resumed_after.append(event.step - 1)
        case events.Step():
            trace.records.append(event)
        case events.Scale():
            if trace.records:
                trace.records[-1].scale = event.scale
        case events.Metrics():
            for name, value in event.values.items():
                trace.metrics.setdefault(name, {})[event.step] = value
        case events.Random():
            trace.drew_random |= event.drew
        case events.Stop():
            trace.stop, trace.unreadable = trace.stop or event.reason, trace.unreadable or event.detail
            trace.unjudged += [name for name in event.unjudged if name not in trace.unjudged]
        case events.Refusal():
            trace.refusal = event
        case events.Backward():
            pass
        case _:
            trace.probes.append(event)
