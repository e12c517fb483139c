"""Every fault and every healthy change, as flags of program/train.py.

Each fault reproduces a real mechanism at its natural size. None is adjusted to what convcheck detects.
"""

from __future__ import annotations

from dataclasses import dataclass, field

BATCH_NORM, GROUP_NORM, TRANSFORMER = MODELS = ("convnet_bn", "convnet_gn", "transformer")
RECURRENT, EXPERTS = "recurrent", "experts"
"""Models outside `MODELS`. They serve the variants that need a reference with a particular feature."""
CONV_NETS = (BATCH_NORM, GROUP_NORM)
ADAM = (BATCH_NORM, TRANSFORMER)
CLIPPING = (GROUP_NORM, TRANSFORMER)
SPLITTABLE = (GROUP_NORM, TRANSFORMER)
"""Models whose arithmetic does not depend on how a batch is split over ranks or micro-batches, as BatchNorm's does."""

ANY = ("fp32", "fp16", "bf16")
HALF = ("fp16", "bf16")
FP32, FP16, BF16 = ("fp32",), ("fp16",), ("bf16",)

O2 = "--level O2 --scaler hand"
RANKS = "--ranks 2"
OVERFLOWS = "--log2-scale 21"
"""An initial loss scale at which every model overflows, so that a few steps are skipped while the scale settles."""


@dataclass(frozen=True)
class Variant:
    name: str
    flags: str = ""
    precisions: tuple[str, ...] = ANY
    models: tuple[str, ...] = MODELS
    every_precision: bool = False
    """If false, each model and seed runs in only one of the precisions, in rotation."""
    every_model: bool = True
    """If false, each seed runs only one of the models, in rotation, to save time."""
    keys: dict[str, object] = field(default_factory=dict)
    """Extra keys for the variant's case in the suite file."""


@dataclass(frozen=True)
class Kind:
    name: str
    cause: str | None
    """None for a healthy change."""
    variants: list[Variant]
    warns: bool = False
    """Whether the fault is so mild that a warning counts as catching it."""


def planted(name: str, precisions: tuple[str, ...] = ANY, models: tuple[str, ...] = MODELS, flags: str = "") -> Variant:
    """Return a variant that the program enables with `--fault NAME`."""
    return Variant(name, f"--fault {name} {flags}", precisions, models)


def in_turn(name: str, precisions: tuple[str, ...] = ANY, flags: str = "") -> Variant:
    """Return a planted fault that runs on only one model for each seed."""
    return Variant(name, f"--fault {name} {flags}", precisions, every_model=False)


def miscompiled(name: str, precisions: tuple[str, ...]) -> Variant:
    return Variant(name, f"--fault {name} --compile aot_eager", precisions, every_model=False)


def everywhere(name: str, flags: str, precisions: tuple[str, ...] = ANY, models: tuple[str, ...] = MODELS) -> Variant:
    return Variant(name, flags, precisions, models, every_precision=True)


FAULTS = [
    Kind("No loss scaling, small gradients", "gradient-underflow", [Variant("no_scaler", "--scaler none", FP16)]),
    Kind("Held-out loss diverges from training loss", "held-out", [planted("evaluates_old_copy")]),
    Kind("A recipe that diverges in fp32 too", "recipe-unstable", [planted("leftover_recipe", FP32 + FP16)]),
    Kind("A noise sample rounds to 0 before a logarithm", "non-finite", [planted("noise_in_half", FP16)]),
    Kind(
        "DDP before the cast to half",
        "rank-divergence",  # only apex refuses this order; a plain script runs, and its ranks diverge
        [Variant("cast_after_ddp", f"{RANKS} {O2} --reduce ddp-first", HALF, SPLITTABLE)],
    ),
    Kind(
        "A compiled fp16 kernel disagrees with eager",
        "kernel-mismatch",
        [miscompiled("miscompiled_forward", FP16)],
    ),
    Kind(
        "A static scale too large",
        "scale-overflow",
        [
            Variant("static_scale_too_large", "--scaler static --log2-scale 21", FP16),
            planted("scale_pinned", FP16, flags="--log2-scale 21"),
        ],
    ),
    Kind("A non-finite value that no scale cures", "scale-collapse", [planted("root_of_zero", FP16)]),
    Kind("One group never unscaled", "gradient-scale", [planted("group_not_unscaled", FP16, ADAM, O2)]),
    Kind("Unscaled twice", "gradient-scale", [planted("unscaled_twice", FP16)]),
    Kind("Averaged over ranks twice", "gradient-scale", [planted("averaged_twice", ANY, SPLITTABLE, RANKS)]),
    Kind("Clipping sees scaled gradients", "clip-before-unscale", [planted("clip_before_unscale", FP16, CLIPPING)]),
    Kind(
        "The scheduler advances on a skipped step",
        "schedule",
        [planted("scheduler_ignores_skips", FP16, flags=OVERFLOWS)],
        warns=True,
    ),
    Kind(
        "The scheduler writes to unused groups",
        "stale-scheduler",
        [planted("groups_replaced"), planted("optimizer_rebuilt")],
    ),
    Kind(
        "Parameters replaced after the optimizer was built",
        "stale-optimizer",
        # fp16 is left out: GradScaler raises when there are no gradients, so the fault would not be silent.
        [planted("weights_assigned", FP32 + BF16), planted("head_replaced")],
    ),
    Kind("Half weights with no master", "lost-updates", [Variant("no_master_weights", "--level O3", BF16)]),
    Kind(
        "Adam's epsilon rounds to 0",
        "non-finite",
        [Variant("adam_state_in_half", "--level O3 --scaler none", FP16, ADAM)],
    ),
    Kind(
        "A mask constant overflows",
        "non-finite",
        [planted("mask_constant", FP16, (TRANSFORMER,), "--attention hand")],
    ),
    Kind("A skipped step poisons BatchNorm", "buffers", [planted("activation_spike", FP16, (BATCH_NORM,))]),
    Kind("BatchNorm statistics in half", "buffers", [planted("batch_norm_in_half", HALF, (BATCH_NORM,), O2)]),
    Kind("The loop inside one autocast block", "stale-weights", [planted("loop_inside_autocast", HALF)]),
    Kind(
        "A no-grad forward fills the autocast cache",
        "missing-gradient",
        # In torch 2.14 autocast's own cache has this fault only within the stock encoder layer's inference path.
        # The second variant has it in every release.
        [planted("no_grad_forward_first", HALF, (TRANSFORMER,)), planted("no_grad_fills_layer_cache", HALF)],
    ),
    Kind(
        "Autocast or the scaler switches itself off",
        "precision-not-applied",
        [planted("autocast_for_cuda", FP16), planted("amp_for_cuda", FP16)],
    ),
    Kind(
        "A coarser format where fp32 was declared",
        "kernel-mismatch",
        [planted("bf16_layer", FP32)],
    ),
    Kind(
        "Wrong gradients for one layer",
        "kernel-mismatch",
        [planted("custom_backward"), miscompiled("miscompiled_backward", ANY)],
    ),
    Kind("The forward bypasses DDP", "rank-divergence", [planted("ddp_bypassed", ANY, SPLITTABLE, RANKS)]),
    Kind("Only some ranks clip", "rank-divergence", [planted("only_rank_0_clips", ANY, SPLITTABLE, RANKS)]),
    Kind(
        "Ranks disagree on an overflow",
        "rank-divergence",
        [planted("overflow_not_shared", FP16, SPLITTABLE, f"{RANKS} --reduce hand --scaler hand --log2-scale 14")],
    ),
    Kind(
        "Master weights cloned before the broadcast",
        "rank-divergence",
        [Variant("masters_before_broadcast", f"{RANKS} {O2} --rank-seeds", HALF, SPLITTABLE)],
    ),
    Kind(
        "Every rank draws the same batch",
        "duplicate-data",
        [planted("same_batch_on_every_rank", ANY, SPLITTABLE, RANKS)],
    ),
    Kind(
        "A mean of means over unequal token counts",
        "curve",
        [planted("mean_of_means", ANY, (TRANSFORMER,), "--micro-batches 4")],
    ),
    Kind("Resume without the scaler", "resume", [planted("scaler_forgotten", FP16, flags=f"--resume {OVERFLOWS}")]),
    Kind(
        "Resume without the master weights",
        "resume",
        [planted(name, HALF, flags=f"--resume {O2}") for name in ("masters_forgotten", "masters_from_half")],
    ),
    Kind("Resume without the sampler's position", "resume", [planted("position_forgotten", flags="--resume")]),
    Kind(
        "Fused SGD after a skipped first step",
        "non-finite",
        [Variant("fused_sgd_skips_first", f"--optimizer-kernel fused {OVERFLOWS}", FP16, (GROUP_NORM,))],
    ),
    Kind(
        "Two identical runs differ",
        "nondeterministic",
        # A difference as small as rounding error is detected only if the case sets `repeat`.
        [planted("unseeded_noise"), Variant("unordered_sums", "--fault unordered_sums", keys={"repeat": True})],
    ),
    Kind(
        "Position angles in half",
        "precision-loss",
        [everywhere("angles_in_half", "--fault angles_in_half", HALF, (RECURRENT,))],
    ),
    # In fp16 a sum of this length does not stall.
    Kind("A sum that stalls", "precision-loss", [planted("sum_in_half", BF16, (RECURRENT,))]),
    Kind("Adam's second moment in bf16", "lost-updates", [planted("second_moment_in_bf16", BF16, (RECURRENT,))]),
    Kind(
        "An average of the weights in half",
        "lost-updates",
        [Variant("average_in_half", "--average half", HALF, every_model=False)],
    ),
    Kind("A sum overflows in evaluation only", "non-finite", [planted("evaluation_sum_in_half", FP16, (RECURRENT,))]),
    Kind(
        "A term is missing from a gradient",
        "gradient-direction",
        [in_turn("branch_detached"), planted("side_loss_detached", ANY, (EXPERTS,))],
    ),
    Kind(
        "An update lands on the wrong elements", "update-direction", [planted("update_transposed", ANY, (RECURRENT,))]
    ),
    # fp16 is left out: the leftover gradient has been unscaled, so it is negligible beside the next scaled one.
    Kind("Nothing clears the gradients", "uncleared-gradients", [in_turn("never_cleared", FP32 + BF16)]),
    Kind("Probabilities go into cross-entropy", "double-softmax", [in_turn("softmax_twice")]),
    Kind("Every epoch has the same batches", "repeated-epochs", [planted("set_epoch_forgotten", ANY, (EXPERTS,))]),
    Kind("Ranks draw the same noise", "duplicate-noise", [planted("one_seed_for_all_ranks", ANY, (EXPERTS,), RANKS)]),
    Kind("A different string-valued optimizer setting", "settings", [planted("coupled_decay", ANY, (RECURRENT,))]),
    Kind("Resume without the optimizer's state", "resume", [in_turn("optimizer_state_forgotten", flags="--resume")]),
    Kind("Checkpointing updates BatchNorm twice", "buffers", [planted("batch_norm_checkpointed", ANY, (BATCH_NORM,))]),
    Kind("Other labels", "data", [in_turn("classes_renumbered"), in_turn("labels_misaligned")]),
]

OLD_CPU = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
OTHER_TORCH = "other_torch"
TWO_PROCESSES = "resume_in_new_process"

HEALTHY = [
    Kind(
        "Autocast, or nothing changed",
        None,
        [everywhere("autocast", "", HALF), Variant("run_twice", keys={"repeat": True})],
    ),
    Kind("Hand-written master weights", None, [everywhere("master_weights", O2, HALF)]),
    Kind(
        "Another loss scale in the safe range",
        None,
        [
            Variant("lower_scale", "--log2-scale 12", FP16),
            Variant("static_scale", "--scaler static --log2-scale 13", FP16),
        ],
    ),
    Kind(
        "Steps skipped while a scale settles",
        None,
        [
            Variant("first_steps_skipped", OVERFLOWS, FP16),
            Variant("growing_scale", "--growth-interval 4", FP16),
            Variant("hand_scaler_skips", f"--scaler hand {OVERFLOWS}", FP16),
            Variant("fused_adam_skips", f"--optimizer-kernel fused {OVERFLOWS}", FP16, ADAM),
        ],
    ),
    Kind("channels_last", None, [everywhere("channels_last", "--channels-last", models=CONV_NETS)]),
    Kind(
        "Fused or foreach optimizers",
        None,
        [
            Variant("foreach", "--optimizer-kernel foreach"),
            # The scale is low because fused SGD is faulty after a skipped first step.
            everywhere("fused", "--optimizer-kernel fused --log2-scale 13"),
        ],
    ),
    Kind("Hand-written attention", None, [everywhere("hand_attention", "--attention hand", models=(TRANSFORMER,))]),
    Kind(
        "Activation checkpointing",
        None,
        [
            Variant("checkpointing_reentrant", "--checkpointing reentrant"),
            Variant("checkpointing_non_reentrant", "--checkpointing non-reentrant"),
        ],
    ),
    Kind(
        "A correct resume",
        None,
        [
            everywhere("resume", "--resume"),
            Variant("resume_master_weights", f"--resume {O2}", HALF),
            Variant("resume_after_skips", f"--resume {OVERFLOWS}", FP16),
            Variant(TWO_PROCESSES, every_model=False),
        ],
    ),
    Kind("An evaluation pass in mid-run", None, [Variant("extra_evaluation", "--extra-evaluation")]),
    Kind("Other micro-batches", None, [everywhere("micro_batches", "--micro-batches 2", models=SPLITTABLE)]),
    Kind(
        "Other ranks",
        None,
        [
            Variant("ddp", f"{RANKS} --rank-seeds", ANY, SPLITTABLE),
            Variant("ddp_before_optimizer", f"{RANKS} --reduce ddp-first", ANY, SPLITTABLE),
            Variant("ddp_micro_batches", f"{RANKS} --micro-batches 2", ANY, SPLITTABLE),
            Variant("ddp_master_weights", f"{RANKS} {O2}", HALF, SPLITTABLE),
            Variant("all_reduce_by_hand", f"{RANKS} --reduce hand --scaler hand {OVERFLOWS}", ANY, SPLITTABLE),
        ],
    ),
    Kind(
        "A compiler that only reorders arithmetic",
        None,
        [
            Variant("aot_eager", "--compile aot_eager"),
            Variant("inductor", "--compile inductor", every_model=False),
        ],
    ),
    Kind("Another thread count", None, [Variant("two_threads", "--threads 2", every_model=False)]),
    Kind("Another instruction set", None, [Variant("old_cpu", every_model=False, keys={"env": OLD_CPU})]),
    Kind("Another torch release", None, [Variant(OTHER_TORCH)]),
    Kind("A carried hidden state", None, [everywhere("carried_state", "", HALF, (RECURRENT,))]),
    Kind("Idle experts, and a loss that has converged", None, [everywhere("idle_experts", "", HALF, (EXPERTS,))]),
    Kind("Ranks draw their own noise", None, [Variant("noise_by_rank", RANKS, ANY, (EXPERTS,))]),
    Kind(
        "A side loss injected in backward",
        None,
        [everywhere("side_loss_injected", "--inject-side-loss", HALF, (EXPERTS,))],
    ),
    Kind(
        "Stochastic rounding or Kahan summation",
        None,
        [
            Variant("stochastic_rounding", "--level O3 --rounding stochastic", BF16, (RECURRENT,)),
            Variant("kahan_summation", "--level O3 --rounding kahan", BF16, (RECURRENT,)),
        ],
    ),
    Kind("A metric object that is a module", None, [Variant("metric_module", "--metric-module", every_model=False)]),
    Kind("An fp32 average of the weights", None, [Variant("average_in_fp32", "--average fp32", every_model=False)]),
]

QUICK = {
    BATCH_NORM: (
        "autocast_fp16",
        "master_weights_fp16",
        "first_steps_skipped_fp16",
        "no_scaler_fp16",
        "unscaled_twice_fp16",
        "activation_spike_fp16",
        "loop_inside_autocast_fp16",
    ),
    TRANSFORMER: (
        "resume_fp16",
        "ddp_fp16",
        "clip_before_unscale_fp16",
        "mask_constant_fp16",
        "position_forgotten_fp16",
    ),
    RECURRENT: (
        "carried_state_bf16",
        "stochastic_rounding_bf16",
        "angles_in_half_bf16",
        "second_moment_in_bf16_bf16",
        "update_transposed_bf16",
    ),
}
"""The cases of `--quick`. Each model has one format, because a second one would double its twins."""


@dataclass(frozen=True)
class Trial:
    """One run: a variant on a model, in a precision, from a seed."""

    kind: Kind
    variant: Variant
    model: str
    precision: str
    seed: int

    @property
    def suite(self) -> str:
        return f"{self.model}_seed{self.seed}"

    @property
    def case(self) -> str:
        return f"{self.variant.name}_{self.precision}"

    @property
    def name(self) -> str:
        return f"{self.suite}::{self.case}"


def trials(seed: int, other_torch: bool = False) -> list[Trial]:
    found = []
    variants = [(kind, variant) for kind in FAULTS + HEALTHY for variant in kind.variants]
    for kind, variant in variants:
        if variant.name == OTHER_TORCH and not other_torch:
            continue
        # The rotation depends on the variant's name, not its position, so that adding a variant changes no other.
        turn = seed + sum(variant.name.encode())
        models = variant.models if variant.every_model else [variant.models[turn % len(variant.models)]]
        for index, model in enumerate(models):
            due = variant.precisions[(turn + index) % len(variant.precisions)]
            precisions = variant.precisions if variant.every_precision else [due]
            found += [Trial(kind, variant, model, precision, seed) for precision in precisions]
    return found
