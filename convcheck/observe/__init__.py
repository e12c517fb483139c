"""Runs inside the user's training process, and writes a trace of what each optimizer step did.

The observer needs only torch and the standard library, because it loads into the user's environment. Training must stay
bitwise identical, and an ordinary step synchronises with the GPU only once, when its event is written.

Read `start.py` first, which assembles the parts. Then follow one step through these files:

- `patches.py` hooks into torch, and reports each forward, backward and optimizer step to the observer.
- `observer.py` measures the step, writes its event, and notifies the listeners that `listener.py` defines.
- `steps.py` decides where a step ends, and `phase.py` whether the program is training or evaluating.

Each folder has one role:

- `boot/` starts the observer in any Python process, with the help of `process.py` and `seeds.py`.
- `recording/` measures the fields of a step's event.
- `numerics/` makes runs comparable: determinism, TF32, half precision on a CPU, and the rounding of twins.
- `integrations/` covers DeepSpeed, weight updates without an optimizer, and the held-out loss.
- `probes/` and `shadow/` run experiments within one step.
- `interventions/` changes a run on purpose, for example to force fp32.

The remaining files are tools that all of these share:

- `model.py`, `tensors.py`, `shards.py` and `graph.py` read the program's objects, and `measure.py` computes on them.
- `wrapping.py` intercepts Python functions, `dispatch.py` single operators, and `dispatch_mode.py` every operator.
- `skipped_losses.py` sees a loss that never reaches `backward()`, and `last_batch.py` can repeat its forward pass.
- `source.py` finds the line that is running, and `private.py` lists the private torch names in use.
"""
