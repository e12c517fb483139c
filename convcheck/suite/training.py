"""The built-in trainer's one argument."""

from __future__ import annotations

from convcheck.suite.recipe import Recipe
from convcheck.suite.schema import Options
from convcheck.suite.values import Section


class Training(Section):
    steps: int
    recipe: Recipe
    options: Options
    device: str = "cpu"
    resume: bool = False
    """Whether this process continues from the checkpoint that `resume_at` left."""
