"""Recognises the step, the losses, the loss scale and the gradient norm by the names that programs give them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

Role = Literal["step", "epoch", "loss", "held_out", "scale", "gradient"]

# In each tuple, an earlier name is preferred to a later one.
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
_NEUTRAL = {"total", "avg", "average", "mean", "global", "metrics", "metric", "lm", "out", "per", "current"}
_NEUTRAL |= {"step", "batch", "iter", "epoch", "running", "reduced", "raw"}
"""Words that leave a loss's meaning unchanged. Any other word, as in `box_loss`, may name one term of the loss."""
_NOT_A_LOSS = {"scale", "scaler", "weight", "best", "min", "max", "std", "time", "samples", "tokens", "coef", "lambda"}
_NOT_A_LOSS |= {"lowest", "previous", "prev", "fn", "function", "name", "type", "lr", "py"}
_NOT_A_SCALE = {"samples", "py"}
_TRADED = {"d", "dis", "disc", "discriminator", "g", "gen", "generator", "gan", "adv", "adversarial", "real", "fake"}
_TRADED |= {"actor", "critic", "policy", "pg", "value", "vf", "v", "q", "qf", "entropy", "alpha"}
_TRADED |= {"kl", "kld", "reg", "aux", "vq", "commit", "commitment", "z", "balancing"}
_GAN_LOSS = re.compile(r"err[DG]|[DG]_([A-Z]\w*|real|fake|adv)")
"""DCGAN, pix2pix and their descendants name a loss for its network alone, as in `errD`, `G_L1` and `D_real`."""
_RISING = re.compile(
    r"acc(uracy)?\d*|top\d*|f1|auc|auroc|m?ap\d*|m?iou|dice|bleu|rouge\w*|psnr|ssim|reward|return|score"
)


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words, without a unit in brackets at its end."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\s[(\[].*[)\]]\s*$", "", name))
    words = re.findall(r"[^\W_]+", spaced.lower())
    return [*words, "loss"] if _GAN_LOSS.fullmatch(name) else words


def is_held_out(name: str) -> bool:
    return any(word in _HELD_OUT for word in split_words(name))


def is_split(name: str) -> bool:
    """Test whether a folder is named for a data split. `train` and `Loss_val` are, but `test_run_3` is not."""
    words = split_words(name)
    rest = [word for word in words if word not in _TRAINING and word not in _HELD_OUT]
    return len(rest) < len(words) and all(x in _LOSSES or x in _NEUTRAL or _RISING.fullmatch(x) for x in rest)


def should_rise(name: str) -> bool:
    """Test whether this is a metric for which higher is better, such as an accuracy."""
    return "loss" not in split_words(name) and any(_RISING.fullmatch(word) for word in split_words(name))


def find_role(name: str) -> tuple[Role, tuple[int, ...]] | None:
    """Return what a column holds, and its rank among other names for the same thing. The lowest rank is the best."""
    all_words = split_words(name)
    words = [word for word in all_words if word not in _TRAINING]
    phrase = " ".join(words)
    if phrase in _STEPS:
        return "step", (_STEPS.index(phrase), len(all_words))
    if phrase in _EPOCHS:
        return "epoch", (_EPOCHS.index(phrase), len(all_words))
    if _NOT_A_SCALE.isdisjoint(words) and (
        re.search(r"\b(loss|grad|amp|scaler) scal(e|er|ing)\b", phrase) or phrase == "scale"
    ):
        return "scale", (len(words),)
    if re.fullmatch(r"(global |total )?(grad(ient)? norm|gnorm)", phrase):
        return "gradient", (len(words),)
    kind = next((x for x in _LOSSES if re.search(rf"\b{x}\b", phrase)), None)
    if kind is None or _NOT_A_LOSS.intersection(words):
        return None
    others = [word for word in words if word not in _NEUTRAL and word not in _HELD_OUT and word not in kind.split()]
    if others and "loss" not in kind:  # such as `energy_cost`
        return None
    rank = len(others) > 0, "total" not in words, _LOSSES.index(kind), len(others)
    if is_held_out(name):
        return "held_out", (*rank, min(_HELD_OUT.index(word) for word in words if word in _HELD_OUT))
    return "loss", rank


def find_best(names: Iterable[str], role: Role) -> list[str]:
    """Return the name that fits the role best, or several if they tie."""
    ranks = {name: found[1] for name in names if (found := find_role(name)) and found[0] == role}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def is_wanted(name: str, named: list[str]) -> bool:
    """Test whether a column has a role, or is one that the user named or its held-out counterpart."""
    return bool(find_role(name)) or any(are_one_quantity([name, x]) for x in named)


def is_partial(name: str) -> bool:
    """Test whether a loss is named as one of several, as `box_loss` is and `total_loss` is not."""
    return "loss" in split_words(name) and not name_quantity(name).issubset(_LOSSES)


def may_rise(name: str) -> bool:
    """Test whether a loss is one that healthy training trades against another, as with a GAN's two losses."""
    return not _TRADED.isdisjoint(split_words(name))


def name_quantity(name: str) -> frozenset[str]:
    """Return the words that say what a column measures, without those for the data split and the averaging."""
    return frozenset(split_words(name)).difference(_NEUTRAL, _TRAINING, _HELD_OUT)


def are_one_quantity(names: list[str]) -> bool:
    """Test whether all names mean one quantity. `train_loss_step` and `val_loss` do; `d_loss` and `g_loss` do not."""
    return len(set(map(name_quantity, names))) == 1
