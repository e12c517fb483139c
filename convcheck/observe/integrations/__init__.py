"""Observes the parts of training that do not go through a plain `optimizer.step()`.

`deepspeed.py` follows DeepSpeed's engine, and `manual_updates.py` a program that updates its weights without an
optimizer. `held_out.py` records the held-out loss, from torch's loss functions or from what Lightning or the Hugging
Face Trainer logs. Each is a `Listener` that calls back into the observer, and none imports its framework.
"""
