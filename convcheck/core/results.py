"""The results of a run. results.json has the same fields as these classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from convcheck.core.errors import Exit, choose_exit_code
from convcheck.core.findings import Finding, NotChecked

FORMAT = 1
Outcome = Literal["passed", "failed", "error", "skipped"]
OUTCOMES: tuple[Outcome, ...] = ("passed", "failed", "error", "skipped")
NoteKind = Literal[
    "identical",
    "same-as",
    "closer",
    "excused",
    "unmatched",
    "chance",
    "noise",
    "twins",
    "forced",
    "kernels",
    "xla",
    "compiled",
    "tf32",
    "intent",
    "stopped",
    "scale",
    "range",
    "seeds",
    "files",
    "read",
    "history",
    "accepted",
    "rerun",
    "other",
]


@dataclass(frozen=True)
class Note:
    kind: NoteKind
    text: str


@dataclass(frozen=True)
class KeptPlace:
    place: str
    lines: list[str] = field(default_factory=list)
    """The text of its source lines. For a module, the line that the finding names in it, if there is one."""
    figures: str = ""
    """The finding's figure without this place and with it, as a sentence. Empty if no trial measured them."""
    block: str = ""
    """The whole statements that an edit of the place's lines replaces, as FILE:FIRST-LAST."""
    block_lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Fix:
    """What `convcheck fix` found. If the outcome is "proven", the rest of the case's result is that of the proof."""

    outcome: Literal["proven", "not needed", "no gain", "not precision", "not found"]
    findings: list[Finding] = field(default_factory=list)
    """The findings that were to be removed."""
    places: list[KeptPlace] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    """The changes of setting, each as a sentence that says what to do."""
    casts: list[KeptPlace] = field(default_factory=list)
    """The lines whose casts to half precision a setting removes."""
    rejected: list[str] = field(default_factory=list)
    """The other remedies that were checked in full, each as a sentence that says why it was not enough."""
    obstacle: str = ""
    """Why no remedy was proven."""
    ran_as: list[str] = field(default_factory=list)
    """The precisions of the arithmetic, before and after."""
    step_seconds: list[float] = field(default_factory=list)
    """The time of a step under the observer, with no probes, before and after."""
    mixed_calls: list[str] = field(default_factory=list)
    """The calls outside the places that needed a cast to accept their fp32 results, each as an instruction."""
    is_transformers: bool = False
    trials: int = 0


@dataclass(frozen=True)
class SamplePoint:
    """What `convcheck watch` measured in a sample. In a long run, one point stands for several samples."""

    step: int
    loss: float | None
    loss_gap: float | None
    floor: float | None
    """The part of the gap that does not average out. It is 0 in compiled code, where it cannot be measured."""
    local_error: float | None
    """The largest relative error that rounding outside matmuls causes in a matmul's input or in a gradient."""
    largest_activation: float | None
    count: int = 1
    """The number of samples. The error and the activation are their largest, and the other figures their mean."""


@dataclass(frozen=True)
class CaseResult:
    name: str
    outcome: Outcome
    seconds: float = 0.0
    """The duration of the case's own run and of the reruns that its verdict needed."""
    findings: list[Finding] = field(default_factory=list)
    """The most likely root cause comes first."""
    reason: str | None = None
    """Why the case is an error, or was skipped."""
    not_checked: list[NotChecked] = field(default_factory=list)
    precision: str = "fp32"
    expect: str | None = None
    intended: list[str] = field(default_factory=list)
    ran_as: str = ""
    """The precisions in which the matmuls and convolutions were observed to run."""
    notes: list[str] = field(default_factory=list)
    band_used: float | None = None
    """The largest deviation of any signal, as a share of its band. Over 1 in a pass, a note or a warning says why."""
    skipped_steps: list[int] = field(default_factory=list)
    seeds: int = 1
    seeds_failed: int = 0
    environment: dict[str, str] = field(default_factory=dict)
    reproduce: str = ""
    folder: str | None = None
    """The folder of the traces and logs. Like all folders here, it is relative to the output folder."""
    replay_folder: str | None = None
    """The folder of the replay of the reference on which the bands were centred."""
    probe_folders: list[str] = field(default_factory=list)
    """The folders of the reruns that were made for probes."""
    has_matmuls: bool = True
    """If the program has no matmul, `ran_as` describes the tensors that it computed."""
    banded_steps: int = 0
    """If different data, starting weights or modes are intended, the number of steps before the difference begins."""
    confirmed: list[tuple[str, int, bool]] | None = None
    """The departures from a band that reruns confirmed: the signal, the step, and whether it is a slow drift."""
    note_kinds: list[NoteKind] = field(default_factory=list)
    """The kind of each of `notes`."""
    twin_folders: list[str] = field(default_factory=list)
    """If twins were made for this case, the folder of the fresh reference run, then the twins' folders."""
    loss_gap: float | None = None
    """The mean of the case's loss minus the fp32 loss, at the same weights and batch. None if that was not measured."""
    loss_gap_error: float | None = None
    """The standard error of `loss_gap`. None if only one step was measured."""
    loss_gap_share: float | None = None
    """`loss_gap` as a share of the fp32 loss. None also where the loss is near zero or changes sign."""
    loss_gap_steps: list[int] = field(default_factory=list)
    """The steps at which `loss_gap` was measured."""
    largest_activation: float | None = None
    """The largest fp16 value in the sampled forward passes, or None if there was none. The limit is 65,504."""
    largest_gradient: float | None = None
    """The largest fp16 value in the sampled backward passes, where values are multiplied by the loss scale."""
    command: str = ""
    """The command, with secrets masked. It is empty for a built-in recipe."""
    force_amp: bool = False
    """Whether convcheck applied `precision` from outside, to a program that trains in fp32."""
    steps: int = 0
    """The number of optimizer steps that were judged. For a log, the number of values."""
    checks: list[str] = field(default_factory=list)
    """The names of the checks that ran."""
    reference_precision: str = "fp32"
    """The precision in which the reference trains."""
    noise_folders: list[str] = field(default_factory=list)
    """The folders of the case's repeats, if the noise between them widened its bands."""
    keep_fp32: list[str] = field(default_factory=list)
    """The places that convcheck ran in fp32."""
    fix: Fix | None = None
    """Set by `convcheck fix` only."""
    samples: list[SamplePoint] = field(default_factory=list)
    """Set by `convcheck watch` only."""

    def with_notes(self, notes: list[Note]) -> CaseResult:
        texts, kinds = [note.text for note in notes], [note.kind for note in notes]
        return replace(self, notes=self.notes + texts, note_kinds=self.note_kinds + kinds)

    def with_text(self, change: Callable[[str], str]) -> CaseResult:
        """Apply a function to each message, and drop the notes that it empties."""
        notes = [Note(kind, text) for kind, text in zip(self.note_kinds, map(change, self.notes), strict=True) if text]
        return replace(
            self,
            reason=self.reason and change(self.reason),
            findings=[x.with_text(change) for x in self.findings],
            not_checked=[replace(x, check=change(x.check), reason=change(x.reason)) for x in self.not_checked],
            fix=self.fix and replace(self.fix, findings=[x.with_text(change) for x in self.fix.findings]),
            notes=[],
            note_kinds=[],
        ).with_notes(notes)

    def notes_of(self, *kinds: NoteKind) -> list[str]:
        return [text for text, kind in zip(self.notes, self.note_kinds, strict=False) if kind in kinds]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "failure"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def cause(self) -> str | None:
        """The cause of the first failure."""
        return self.failures[0].cause if self.failures else None


@dataclass(frozen=True)
class SuiteResult:
    name: str
    file: str
    cases: list[CaseResult]
    baseline: dict[str, str] = field(default_factory=dict)
    """When, where and with which library versions the baseline was recorded."""
    baseline_copy: str | None = None
    """The path of a copy of the baseline, relative to the output folder."""
    baseline_problem: str | None = None
    """Why the suite's baseline could not be used: missing, stale or damaged."""
    fresh_baseline: bool = False
    """Whether the baseline was recorded in this run, so that a regression since an earlier run cannot be detected."""
    of_logs: bool = False
    """Whether the cases are the logs of finished runs. They have no baseline, and `file` names their references."""
    is_watched: bool = False
    """Whether the one case is a real job under `convcheck watch`. The results are `interrupted` until it has ended."""


@dataclass(frozen=True)
class Results:
    suites: list[SuiteResult]
    started: str = ""
    seconds: float = 0.0
    device: str = "cpu"
    convcheck: str = ""
    interrupted: bool = False
    """True until the run has ended normally."""
    left_out: list[str] = field(default_factory=list)
    """The cases that need more ranks than --max-ranks allows, as suite::case."""
    problems: list[str] = field(default_factory=list)
    """Reports that could not be written."""
    format: int = FORMAT
    notices: list[str] = field(default_factory=list)
    """Warnings about the whole run, such as a GPU that could not be used."""

    @property
    def cases(self) -> list[CaseResult]:
        return [case for suite in self.suites for case in suite.cases]

    @property
    def is_watching(self) -> bool:
        return self.interrupted and any(suite.is_watched for suite in self.suites)

    def count(self, outcome: Outcome) -> int:
        return sum(case.outcome == outcome for case in self.cases)

    @property
    def exit_code(self) -> Exit:
        applies = {
            Exit.INTERRUPTED: self.interrupted,
            Exit.USAGE: any(suite.baseline_problem for suite in self.suites),
            Exit.FAILED: self.count("failed"),
            Exit.UNJUDGED: self.count("error") or self.problems,
            Exit.NOTHING_RAN: not self.count("passed"),
        }
        return choose_exit_code([code for code, so in applies.items() if so])

    @property
    def passed(self) -> bool:
        return self.exit_code == Exit.PASSED
