"""Turns a suite's cases into jobs for the runner, and chooses the folder for each job's traces."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from convcheck.core.errors import RunError
from convcheck.judge.progress import Progress
from convcheck.runner.job import Job, Run
from convcheck.runner.machine import Machine
from convcheck.runner.requirements import count_ranks, spans_nodes, why_it_cannot_run
from convcheck.runner.run_errors import ACROSS_NODES, PYTHON_ONLY, crashed_in_observer, file_warnings, ran_out_of_memory
from convcheck.suite.model import DEFAULT_TIMEOUT, Suite, file_name
from convcheck.suite.schema import Case, Options, Training
from convcheck.trace.folder import holds_a_run, own_names
from convcheck.trace.run_plan import (
    Interventions,
    LengthPlan,
    Numerics,
    ProbePlan,
    ReplayedStep,
    RunPlan,
    Settings,
    ShadowPlan,
    TwinId,
)
from convcheck.trace.search import SearchPlan

_TRAINER_FAULTS = {"forget", "miscompile", "fp8_scale"}
_PRELOADED = ["torchvision", "convcheck.train.loop"]
"""What the fork server imports for the built-in trainer, and for `preload: true`."""
_LIGHT_MODELS = ("convnet", "transformer")


@dataclass(frozen=True)
class Variation:
    """How a rerun differs from the case's own run."""

    steps: int | None = None
    seed: int = 0
    attempt: int = 0
    """A deliberate repeat uses a different number, so that the job cache does not return the earlier run."""
    twin: TwinId | None = None
    forked_twins: list[int] = field(default_factory=list)
    probes: ProbePlan | None = None
    """The default is `Jobs.probes_of` the case."""
    replay: list[ReplayedStep] = field(default_factory=list)
    eager: bool = False
    keep_checkpointing: bool = False
    force_fp32: bool = False
    after_set_up: bool | None = None
    """Whether forced fp32 begins only at the first forward pass. The default is True for a quantised model."""
    search: SearchPlan | None = None
    length: LengthPlan | None = None
    force_amp_if_fp32: str | None = None


UNCHANGED = Variation()
UNPROBED = Variation(probes=ProbePlan())


def split_env(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split `env NAME=VALUE ... PROGRAM` into its variables and the program, which a fork server can then start."""
    assignments = list(itertools.takewhile(re.compile(r"\w+=").match, command[1:]))
    variables, rest = dict(x.split("=", 1) for x in assignments), command[1 + len(assignments) :]
    # Under `env:`, CUDA_VISIBLE_DEVICES would also replace the list of GPUs that the run may use.
    is_plain = command[:1] == ["env"] and rest and not rest[0].startswith("-")
    return (variables, rest) if is_plain and "CUDA_VISIBLE_DEVICES" not in variables else ({}, command)


@dataclass(frozen=True)
class Jobs:
    suite: Suite
    machine: Machine
    folder: Path
    progress: Progress = field(default_factory=Progress)
    quick: bool = False
    """Whether a case is judged by its own run alone, with no rerun."""
    later_steps: int = 0
    """If the judged steps are only a first stage, the number of steps that other optimizers took after it."""
    amp_until_backward: bool = False
    """Whether `force_amp` covers the loss too, because autocast around the model changed nothing."""
    settings: Settings = field(default_factory=Settings)
    """What `convcheck fix` changes in the cases' commands."""

    def can_run(self, case: Case) -> bool:
        return why_it_cannot_run(self.suite, case, self.machine.hardware) is None

    def folder_of(self, case: Case) -> Path:
        return self.folder / file_name(case.name)

    def beside(self, name: str) -> Jobs:
        """Return these jobs in a folder of their own, for a changed copy of a case.

        It is not inside this one, because the next command would not find and remove its runs at that depth.
        """
        return replace(self, folder=self.folder.with_name(f"{self.folder.name}+{name}"))

    def announce(self, launches: int, caveat: str = "") -> None:
        """Tell the user, before the first launch, how often their program will start and what that can affect."""
        if self.suite.file.recipe is None:
            exception = ", except in the writable paths" if any(x.writable for x in self.suite.cases) else ""
            files = "" if self.machine.guards_python_only else f" Its changes to files are discarded{exception}."
            how_often = ("once" if launches == 1 else f"about {launches} times") + caveat
            self.progress.remark(
                f"convcheck will start your program {how_often}.{files} Experiment trackers run offline, "
                "and pushes to the Hugging Face Hub are skipped. Its other network calls are real."
            )

    def run(self, case: Case) -> Run:
        """Make the case's own run, in a folder named after the case."""
        folder = self.folder_of(case)
        if (foreign := own_names(folder)) and not holds_a_run(folder):
            raise RunError(f"{foreign[0]} would be overwritten, and convcheck did not write it. Choose another --out.")
        job = self.of(case)
        run = self._get(case, job, folder)
        if run.job is not job:  # it was repeated without some probes, and the case's folder holds the run that crashed
            return run
        if run.folder != folder and run.folder.exists() and not holds_a_run(folder):
            folder.mkdir(exist_ok=True, parents=True)
            for path in reversed(own_names(run.folder)):  # the job cache had this run, in another folder
                shutil.copy(path, folder)
        return replace(run, folder=folder)

    def folder_of_rerun(self, purpose: str, job: Job) -> Path:
        # No case's folder can have this name, because `file_name` drops the plus.
        return self.folder / "+reruns" / f"{purpose}-{job.key}"

    def rerun(self, purpose: str, case: Case, variation: Variation = UNCHANGED) -> Run:
        job = self.of(case, variation)
        run = self._get(case, job, self.folder_of_rerun(purpose, job))
        if variation.eager and not variation.keep_checkpointing and ran_out_of_memory(run):
            return self.rerun(purpose, case, replace(variation, keep_checkpointing=True))
        return run

    def _get(self, case: Case, job: Job, folder: Path) -> Run:
        if job.spans_nodes or self.machine.guards_python_only:
            self.machine.notice(ACROSS_NODES if job.spans_nodes else PYTHON_ONLY)
        run = self.machine.runs.get(job, folder)
        may_drop_probes = job.run_plan.probes.shadow and not job.run_plan.interventions.eager and not self.quick
        if may_drop_probes and crashed_in_observer(run):
            # The shadow step needs memory, and some operators refuse a dispatch mode. Neither is the program's fault.
            job = replace(job, run_plan=replace(job.run_plan, probes=ProbePlan(job.run_plan.probes.steps)))
            run = self.machine.runs.get(job, self.folder_of_rerun("unshadowed", job))
        if run.ending.changes.python_only and not job.spans_nodes:  # on a Ray node
            self.machine.notice(PYTHON_ONLY)
        for path in run.ending.changes.missing_writable if run.ending.status == "finished" else ():
            words = f"{path} is given as writable, but it does not exist, and the program did not create it."
            self.machine.notice(job.secrets.hidden_in_prose(words))
        if run.ending.not_preloaded and case.command:
            self.machine.notice(f"`preload:` is not fully used in {self.suite.name}: {run.ending.not_preloaded}.")
        if case is self.suite.reference:  # the reference has no result in which to report these
            for warning in file_warnings(run):
                words = self.suite.secrets.hidden_in_prose(warning.message.replace("\n", " "))
                self.machine.notice(f"Warning about the reference of {self.suite.name}: {words}", self.suite.name)
        return run

    def reference(self) -> Run:
        return self.rerun("reference", self.suite.reference)

    def _is_quantised(self, case: Case) -> bool:
        """Whether the model is quantised. fp32 weights would quantise differently, so fp32 is then forced later."""
        if case is self.suite.reference and self.suite.forces_fp32:  # unless it is, this is the reference's own run
            ranks = self.rerun("reference", case, Variation(after_set_up=False)).ranks
        else:
            ranks = self.rerun("set-up", case, replace(UNPROBED, steps=1, force_fp32=True, after_set_up=False)).ranks
        # If there is no trace, a quantiser may have raised an error on the fp32 weights.
        return not ranks or any(tensor.quantised for _, tensor in ranks[0].tensors.values())

    def of(self, case: Case, variation: Variation = UNCHANGED) -> Job:
        suite, ranks = self.suite, count_ranks(case, self.machine.hardware)
        spans = spans_nodes(case)
        gpus = ranks if self.machine.hardware.device == "cuda" else 0
        if spans:  # the command's own launcher chooses among all the GPUs
            gpus = len(self.machine.hardware.gpus)
        run_plan = self._run_plan(case, variation, gpus)
        preload = suite.file.preload
        heavy = case.recipe is not None and case.recipe.model not in _LIGHT_MODELS
        variables, command = split_env(case.command or [])
        return Job(
            stages=[command] if command else self._trainer_stages(case, run_plan),
            cwd=suite.working_folder(case),
            run_plan=run_plan,
            env=case.env | variables,
            writable=[os.path.expanduser(path) for path in case.writable],
            is_command=case.command is not None,
            ranks=case.ranks,
            cores=ranks,
            gpus=gpus,
            threads=self.machine.threads,
            timeout=case.timeout or DEFAULT_TIMEOUT,
            spans_nodes=spans,
            may_fork=case.command is None or preload is not False,
            preload=preload if case.command and isinstance(preload, list) else _PRELOADED,
            attempt=variation.attempt,
            group=str(suite.path),
            cost=run_plan.steps * (20 if heavy else 1) * (3 if case.compile else 1) * (1.3 if case.is_half else 1),
        )

    def probes_of(self, case: Case) -> ProbePlan:
        """Plan the probes of a case's own run. The built-in trainer in fp32 has nothing for the shadow step to find."""
        suite, steps = self.suite, [1, self.suite.steps]
        if case.command is None and not case.is_half:
            return ProbePlan(steps, module_steps=steps)
        max_loss_gap = suite.file.max_loss_gap if case.max_loss_gap is None else case.max_loss_gap
        # The built-in trainer logs its evaluations, so bands cover them.
        shadow = ShadowPlan(suite.steps, max_loss_gap, evaluations=case.command is not None)
        return ProbePlan(steps, module_steps=steps, shadow=shadow)

    def _run_plan(self, case: Case, variation: Variation, gpus: int) -> RunPlan:
        suite, is_reference = self.suite, case is self.suite.reference
        tf32: Literal["on", "off", "never"] = "off"  # a user's case may enable TF32, which is then under test
        if case.precision == "tf32" and not variation.force_fp32:
            tf32 = "on"
        elif is_reference or case.recipe is not None or variation.force_fp32:
            tf32 = "never"
        is_forced = variation.force_fp32 or (is_reference and suite.forces_fp32)
        after_set_up = variation.after_set_up
        return RunPlan(
            steps=variation.steps or suite.steps,
            numerics=Numerics(
                variation.seed, tf32, case.half_kernels == "native", suite.file.deterministic, variation.twin
            ),
            probes=variation.probes or self.probes_of(case),
            interventions=Interventions(
                replay=variation.replay,
                eager=variation.eager,
                keep_checkpointing=variation.keep_checkpointing,
                force_fp32=is_forced,
                after_set_up=is_forced and (self._is_quantised(case) if after_set_up is None else after_set_up),
                force_amp=case.precision if case.force_amp and not is_forced else None,
                force_amp_if_fp32=variation.force_amp_if_fp32,
                amp_until_backward=self.amp_until_backward and case.force_amp and not is_forced,
                keep_fp32=[] if is_forced else case.keep_fp32,
                search=variation.search,
                settings=Settings() if is_reference or is_forced else self.settings,
                plant=case.plant.model_dump(exclude_none=True, exclude=_TRAINER_FAULTS),
                forked_twins=variation.forked_twins,
            ),
            measure_gpu_memory=gpus == 1 and not spans_nodes(case),
            length=variation.length,
        )

    def _trainer_stages(self, case: Case, run_plan: RunPlan) -> list[list[str]]:
        assert case.recipe is not None
        options = Options.model_validate(case.model_dump(include=set(Options.model_fields)))
        if run_plan.interventions.eager and not run_plan.probes.compile_modules:  # the back end would start for nothing
            order = options.order and [step for step in options.order if step != "compile"]
            options = options.model_copy(update={"compile": None, "order": order})
        training = Training(
            steps=self.suite.steps, recipe=case.recipe, options=options, device=self.machine.hardware.device
        )
        stages = [training, training.model_copy(update={"resume": True})] if case.resume_at else [training]
        return [["{python}", "-P", "-m", "convcheck.train", stage.model_dump_json()] for stage in stages]
