"""The shadow step: in a disposable rerun, each low-precision operator is run again in fp32, beside the real one.

One dispatch mode (`mode.py`) sees every operator, and keeps the fp32 results, or shadows, in two lanes:

- The local lane (`values.py`) starts afresh at each matmul. It finds a line that loses precision outside matmuls.
- The fp32 lane (`fp32_lane.py`) never starts afresh. It gives the loss that fp32 has at the same weights and batch, and
  `attribution.py` divides the gap between the two losses among the places that round.

Both lanes share one memory budget (`store.py`). `changes.py` follows tensors that outlive a step, `float8.py` casts to
fp8, and `ranges.py` the largest fp16 values. `probes/shadow.py` switches each part on at the planned steps, and writes
what it measured to the trace.
"""
