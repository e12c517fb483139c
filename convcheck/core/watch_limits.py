"""The limits on which a watched job and its judge must agree."""

FORK_SECONDS = 30
"""The fork that traces an inf or NaN is ended after this time, and the judge then stops waiting for it."""
WINDOW = 32
"""Infs and NaNs within this many steps are taken to have one cause. A loss scale falls to 1 in fewer steps."""
