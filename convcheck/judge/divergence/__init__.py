"""Finds the first point at which two runs differ by more than rounding explains, with no knowledge of the fault.

`observe/probes/flow.py` sketches the values of both runs, and `experiments/divergence.py` makes those runs.

- `landmarks.py` compares the values that both runs know by name, in the order of a step. Start there.
- `origin.py` follows the first that differs back through the operators that computed it, to a source line.
- `wording.py` puts the result into a finding.
"""
