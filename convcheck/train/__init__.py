"""The built-in trainer: one more training program, watched like any other."""
