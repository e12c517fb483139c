"""What any watched process runs under: determinism, TF32, half precision on CPUs, rounding twins."""
