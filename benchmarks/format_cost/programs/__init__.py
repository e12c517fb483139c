"""One training program in each module. Its `task()` is trained by `benchmarks.format_cost.train`."""
