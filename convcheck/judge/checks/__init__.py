"""Pure functions from evidence to findings. None knows another; what two need is in `facts`."""
