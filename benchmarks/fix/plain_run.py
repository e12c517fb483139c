"""python plain_run.py ARGUMENTS: runs `python ARGUMENTS` twice in this process, and prints the CPU seconds of each.

The first time includes starting Python and the imports. The second is the training alone.
"""

import os
import runpy
import sys
import time

import torch

torch.set_num_threads(1)
sys.path.insert(0, os.getcwd())
is_module = sys.argv[1] == "-m"
sys.argv = sys.argv[2:] if is_module else sys.argv[1:]
name, ends = sys.argv[0], []
for _ in range(2):
    if is_module:
        runpy.run_module(name, run_name="__main__")
    else:
        runpy.run_path(name, run_name="__main__")
    ends.append(time.process_time())
print(ends[0], ends[1] - ends[0])
