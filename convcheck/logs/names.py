"""What a column holds, by its name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

Role = Literal["step", "epoch", "loss", "held_out", "scale", "gradient"]

# Each list has the best first.
_STEPS = (
    "global step",
    "num updates",
    "current steps",
    "step",
    "steps",
    "iteration",
    "iter",
    "iters",
    "iter num",
    "it",
    "itr",
    "update",
    "updates",
    "num steps",
    "batch",
    "batch idx",
)
_EPOCHS = ("epoch", "epochs", "ep")
_LOSSES = ("loss", "losses", "nll", "cross entropy", "cost", "mse", "perplexity", "ppl")
_HELD_OUT = ("val", "valid", "validation", "eval", "evaluation", "dev", "heldout", "held", "test", "testing")
_TRAINING = {"train", "training", "trainer", "tr", "trn"}
_PLAIN = {"total", "avg", "average", "mean", "global", "metrics", "metric", "lm", "out", "per", "current"}
_PLAIN |= {"step", "batch", "iter", "epoch", "running", "reduced", "raw"}
"""These words leave a loss the whole loss. Any other, as in `box_loss`, may make it one term of several."""
_NO_LOSS = {"scale", "scaler", "weight", "best", "min", "max", "std", "time", "samples", "tokens", "coef", "lambda"}
_RISING = re.compile(
    r"acc(uracy)?\d*|top\d*|f1|auc|auroc|m?ap\d*|m?iou|dice|bleu|rouge\w*|psnr|ssim|reward|return|score"
)


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\s[(\[].*[)\]]\s*$", "", name))
    return re.findall(r"[^\W_]+", spaced.lower())


def is_held_out(name: str) -> bool:
    return any(word in _HELD_OUT for word in words(name))


def is_split(name: str) -> bool:
    """As `train` and `Loss_val` are, and `test_run_3` is not."""
    own = words(name)
    rest = [word for word in own if word not in _TRAINING and word not in _HELD_OUT]
    return len(rest) < len(own) and all(x in _LOSSES or x in _PLAIN or _RISING.fullmatch(x) for x in rest)


def should_rise(name: str) -> bool:
    return "loss" not in words(name) and any(_RISING.fullmatch(word) for word in words(name))


def role_of(name: str) -> tuple[Role, tuple[int, ...]] | None:
    """With its rank among the names of that role, the lowest best."""
    every = words(name)
    own = [word for word in every if word not in _TRAINING]
    phrase = " ".join(own)
    if phrase in _STEPS:
        return "step", (_STEPS.index(phrase), len(every))
    if phrase in _EPOCHS:
        return "epoch", (_EPOCHS.index(phrase), len(every))
    if "samples" not in own and (re.search(r"\b(loss|grad|amp|scaler) scal(e|er|ing)\b", phrase) or phrase == "scale"):
        return "scale", (len(own),)
    if re.fullmatch(r"(global |total )?(grad(ient)? norm|gnorm)", phrase):
        return "gradient", (len(own),)
    kind = next((x for x in _LOSSES if re.search(rf"\b{x}\b", phrase)), None)
    if kind is None or _NO_LOSS.intersection(own):
        return None
    others = [word for word in own if word not in _PLAIN and word not in _HELD_OUT and word not in kind.split()]
    if others and "loss" not in kind:  # such as `energy_cost`
        return None
    rank = len(others) > 0, "total" not in own, _LOSSES.index(kind), len(others)
    if is_held_out(name):
        return "held_out", (*rank, min(_HELD_OUT.index(word) for word in own if word in _HELD_OUT))
    return "loss", rank


def best(names: Iterable[str], role: Role) -> list[str]:
    """The names that fit the role best. Several are a tie."""
    ranks = {name: found[1] for name in names if (found := role_of(name)) and found[0] == role}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def are_one_quantity(names: list[str]) -> bool:
    """As `train_loss_step` and `val_loss` are, and `d_loss` and `g_loss` are not."""
    return len({frozenset(words(name)).difference(_PLAIN, _TRAINING, _HELD_OUT) for name in names}) == 1
