"""How often `convcheck compare` is right on real runs of a few thousand steps."""
