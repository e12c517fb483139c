"""A fork server preloads this module, so that each job installs its own stand-in without importing torch again."""

import importlib
import os

from convcheck.observe import process

_prepare = process.prepare


def _install_and_prepare():
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        importlib.import_module("stand_in").install()
    _prepare()


process.prepare = _install_and_prepare
