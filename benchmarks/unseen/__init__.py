"""Public bug reports of kinds that no check was written for, each reproduced with and without its fix."""
