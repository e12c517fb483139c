"""Watches any training process and writes its trace. Needs only torch and the standard library."""
