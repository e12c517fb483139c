"""The built-in trainer, which trains a suite's recipe. convcheck observes it like any other training program.

Start with `Trainer.step` in `loop.py`. `set_up.py` prepares the model and the optimizer in the order that the case
gives, `precision.py` holds apex's levels O0 to O3 and the loss scalers, and `xla/` is a `torch.compile` back end. The
stored baselines depend on every bit of a run, so all random numbers come from `draws.py`.
"""
