"""Measures convcheck's time and memory, as ratios of figures from the same run of the benchmark."""
