"""A fork server preloads this module, so that each job installs its own stand-in without importing torch again."""

import os

import stand_in

from convcheck.observe import process

_prepare = process.prepare


def _install_and_prepare():
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        stand_in.install()
    _prepare()


stand_in.register_kernels()
process.prepare = _install_and_prepare
