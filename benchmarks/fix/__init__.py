"""Runs `convcheck fix` on the precision faults of the other benchmarks, and confirms each fix by a long run."""
