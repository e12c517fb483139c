"""The part of `convcheck watch` that runs inside the user's real job. It must not change a bit of the job's results.

Start with `sampler.py`, which counts the steps, begins and ends the samples, and contains every error of convcheck's.

- `hooks.py` reports the job's backward passes and updates to the sampler.
- `schedule.py` chooses the steps to sample.
- `sample.py` observes two consecutive steps with the usual observer and probes.
- `interceptor.py` passes those steps' operators to the shadow step, without changing which kernels run.
- `compiled.py` supplies the shadows of compiled code, from a side pass whose results are thrown away.
- `losses.py` reads the loss of every step.
- `non_finite.py` follows a loss that is inf or NaN. `fork.py` and `loss_tail.py` help it to find the cause.
- `writer.py` hands the results to the judge, which is `judge/monitor.py`.
"""
