"""An acceptance test on a real GPU, which runs and measures everything that convcheck claims for CUDA."""
