"""Public bug reports of kinds that no check was written for, each reproduced beside its fixed twin."""
