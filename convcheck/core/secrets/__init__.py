"""Baselines get committed and reports get published, so neither may hold a secret.

A secret is known by its name (a variable, a flag, a key) or by its form (a URL's password, a webhook, a private key).
A baseline holds a marker in its place, and no hash, from which a weak one could be guessed. A report holds its name.
"""

from convcheck.core.secrets.hiding import Secrets
from convcheck.core.secrets.masking import masked, masked_arguments, masked_command, same_value

__all__ = ["Secrets", "masked", "masked_arguments", "masked_command", "same_value"]
