"""The nightly job's memory: one record for each run, and what they show together."""
