"""The record that passes from a watched process to the checks."""
