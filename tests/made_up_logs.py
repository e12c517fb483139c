"""Made-up training logs."""

import numpy as np

from convcheck.logs.model import Curve, Log

STEPS = np.arange(1.0, 2001)


def falling(seed=0, noise=0.02, steps=STEPS):
    """Return a noisy loss curve that falls from 5 to 1."""
    return (1 + 4 * np.exp(-steps / 200)) * (1 + noise * np.random.default_rng(seed).standard_normal(len(steps)))


def after(step, values, changed):
    return np.where(step <= STEPS, changed, values)


def log(loss, every=1, **others):
    def curve(name, values):
        return Curve(name, STEPS[every - 1 :: every], np.asarray(values, float)[every - 1 :: every])

    names = {"held_out": "val_loss", "scale": "loss_scale", "gradient": "grad_norm"}
    return Log("run", curve("loss", loss), **{role: curve(names[role], values) for role, values in others.items()})


def write_csv(path, loss):
    path.write_text("step,loss\n" + "".join(f"{step:.0f},{value}\n" for step, value in zip(STEPS, loss, strict=True)))
    return path
