"""The further runs that a verdict may need. A healthy case needs few, and each kind of failure has its own.

Each is an `Experiment` with an `is_needed` condition. They run in the order below, and each can use the results of
the earlier ones. Checks read their traces through `Evidence.rerun(purpose)`.
"""

from convcheck.judge.experiments import closer_to_fp32, divergence, feedback, reference, reruns, twins

EXPERIMENTS = (
    reference.RepeatReference(),
    feedback.WeightDependentInputs(),
    feedback.AdaptiveSettings(),
    reference.Replay(),
    reruns.SameAs(),
    reruns.ProbeRerun(),
    reruns.WithoutResume(),
    reruns.RequestedRepeat(),
    reruns.RepeatBeforeComparingBits(),
    reruns.NonFiniteOrigin(),
    reruns.InFp32(),
    # The experiments above need no bands. If they decide the verdict, no twins are made.
    twins.MissingTwins(),
    reference.RepeatReferenceAfterTwins(),
    closer_to_fp32.CloserToFp32(),
    reruns.InFp32BesideLossGap(),
    twins.FinalLoss(),
    twins.ConfirmDeparture(),
    reruns.EagerMode(),
    twins.HalfWeightTwins(),
    feedback.ResampledTwins(),
    reruns.RepeatAfterFailure(),
    reference.ReplayWithOverflows(),
    # These edit the diagnosis, so they must come after all that add evidence.
    divergence.FirstDivergence(),
    divergence.RoundingOrBug(),
    divergence.DifferenceInFp32(),
    reference.TodaysReference(),
    reruns.OtherSeeds(),
)
