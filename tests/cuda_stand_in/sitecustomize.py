"""Installs the stand-in in every Python process that imports torch, before convcheck's observer starts."""

import importlib
import importlib.machinery
import os
import sys


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            importlib.import_module("stand_in").install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(1, _Finder())
