"""Baselines get committed and reports get published, so neither may hold a secret.

A secret is known by its name (a variable, a flag, a key) or by its form (a URL's password, a webhook, a private key).
A baseline holds a hash of it, which still shows when it changes. A report holds its name.
"""

from convcheck.secrets.hashing import masked, masked_arguments, masked_command, same_value
from convcheck.secrets.hiding import Secrets

__all__ = ["Secrets", "masked", "masked_arguments", "masked_command", "same_value"]
