"""Controls the arithmetic of an observed process, so that runs repeat exactly and precisions can be compared.

Start with `kernels.py`, which intercepts the matmuls, convolutions and attention that `operators.py` lists. It counts
their work, emulates tensor cores on a CPU, and adds the rounding noise of `twins.py`. `determinism.py` and `tf32.py`
set torch's switches. `draws.py` and `attention.py` make random numbers the same in every precision.
"""
