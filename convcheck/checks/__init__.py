"""Pure functions from a run's traces and a baseline to findings."""
