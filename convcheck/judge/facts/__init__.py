"""What can be read off a run, for checks, follow-up runs and reports to share. Nothing here is a verdict."""
