"""What convcheck costs, as ratios of things measured in one run."""
