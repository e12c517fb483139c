"""The programs with a precision fault or an overflow, gathered from the other benchmarks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import harness
from benchmarks.detection import catalogue, suites
from benchmarks.format_cost import labels
from benchmarks.format_cost.train import build

_CAUSES = ("precision-loss", "lost-updates", "non-finite", "scale-collapse", "scale-overflow", "gradient-underflow")
_REPORTS = {
    "divergence_in_half": "bf16",
    "clip_norm_overflow": "fp16",
    "embedding_sum_saturates": "bf16",
    "epsilon_follows_dtype": "bf16",
    "noise_without_tails": "bf16",
}
"""The public bug reports that the checks have met and that are faults of precision, with their formats."""
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Program:
    name: str
    folder: Path
    precision: str
    command: str
    reference: str
    """Both commands follow `python`, and may have `STEPS` in place of a number."""
    steps: int
    long_steps: int
    label: labels.Program | None = None
    """The final losses of long runs, if they are known."""
    keys: dict[str, object] = field(default_factory=dict)

    def write_suite(self, folder: Path, steps: int) -> Path:
        """The program trains for `long_steps` in any case, so that the steps of a check begin its long run."""
        folder.mkdir(parents=True, exist_ok=True)
        command, reference = (
            f"{{python}} {x}".replace("STEPS", str(self.long_steps)) for x in (self.command, self.reference)
        )
        case: dict[str, object] = {"name": "case", "precision": self.precision, "command": command}
        return harness.write_suite(folder, self.name, steps, reference, [case], cwd=str(self.folder), **self.keys)


def list_programs(checkpoints: Path) -> dict[str, Program]:
    programs = [*_from_detection(), *_from_unseen(), *_from_format_cost(checkpoints), _flan_t5()]
    return {program.name: program for program in programs}


def _from_detection() -> Iterator[Program]:
    """Take each fault on its first model."""
    for x in {x.case: x for x in reversed(catalogue.trials(seed=0)) if x.kind.cause in _CAUSES}.values():
        reference = f"train.py {x.model} --steps STEPS"
        command = f"{reference} --precision {x.precision} {x.variant.flags}"
        yield Program(x.case, suites.PROGRAM, x.precision, command, reference, suites.STEPS, 300)


def _from_unseen() -> Iterator[Program]:
    folder, long_steps = _ROOT / "benchmarks" / "unseen" / "program", 300
    keys: dict[str, object] = {"env": {"TRAINING_STEPS": str(long_steps)}}
    for name, precision in _REPORTS.items():
        command, reference = f"{name}.py {precision} --fault", f"{name}.py fp32"
        yield Program(name, folder, precision, command, reference, 40, long_steps, keys=keys)


def _from_format_cost(checkpoints: Path) -> Iterator[Program]:
    for x in (x for x in labels.load().values() if x.harmed):
        flags = f"--steps STEPS --checkpoint {checkpoints / x.name}.pt" if x.from_checkpoint else "--steps STEPS"
        command, reference = (f"-m benchmarks.format_cost.train {x.name} {y} {flags}" for y in (x.precision, "fp32"))
        yield Program(x.name, _ROOT, x.precision, command, reference, 40, build(x.name, 0).steps, x)


def _flan_t5() -> Program:
    keys: dict[str, object] = {"must_learn": False, "preload": ["transformers.models.t5.modeling_t5"]}
    command, reference = (f"flan_t5.py {x} --steps STEPS" for x in ("fp16", "fp32"))
    return Program("flan_t5", Path(__file__).parent, "fp16", command, reference, 10, 60, keys=keys)
