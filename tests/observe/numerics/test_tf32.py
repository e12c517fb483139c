"""TF32 starts off, and the program's own switches work as they do unwatched."""

import itertools
import json
import subprocess
import sys

import pytest

from convcheck.observe.start import apply_numerics
from convcheck.trace.run_plan import Numerics

SETTINGS = [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.allow_tf32 = True",
    "b.cudnn.conv.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('high')",
]
# torch's first state cannot be set again, so each trial gets a fork of a process that has not touched it.
TRIALS = """
import gc; gc.disable()  # collections slow down the import of torch, and each fork
import json, os, sys, torch
from convcheck.observe.numerics import tf32
b, coarse = torch.backends, tf32.coarse_fp32_allowed
def flags():
    with b.cudnn.flags(enabled=False):
        return True
def state():
    found = {}
    for read in ("b.cuda.matmul.fp32_precision", "b.cudnn.conv.fp32_precision", "b.cuda.matmul.allow_tf32",
                 "b.cudnn.allow_tf32", "torch.get_float32_matmul_precision()", "coarse()", "flags()"):
        try:
            found[read] = eval(read)
        except RuntimeError:
            found[read] = "raises"
    return found
def trial(first, second, watched):
    if watched:
        tf32.keep_cudnn_flag_readable()
        tf32.set_tf32(False)
    exec(first)
    found = {}
    if watched == "probed":
        with tf32.exact_fp32():
            found["coarse in a probe"] = tf32.coarse_fp32_allowed()
    exec(second)
    print(json.dumps(found | state()), flush=True)
    if watched == "probed":
        tf32.set_tf32(False)
        print(json.dumps(state()), flush=True)
for arguments in json.load(sys.stdin):
    if os.fork() == 0:
        trial(*arguments)
        os._exit(0)
    os.wait()
os._exit(0)  # a normal exit spends a second on tearing torch down
"""


def test_any_two_settings_act_as_they_do_unwatched():
    pairs = list(itertools.product(SETTINGS, SETTINGS[:4]))
    trials = [[*pair, mode] for pair in pairs for mode in ("", "watched", "probed")]
    done = subprocess.run([sys.executable, "-c", TRIALS], input=json.dumps(trials), capture_output=True, text=True)
    found = iter(map(json.loads, done.stdout.splitlines()))
    for pair in pairs:
        plain, watched, probed, forbidden = itertools.islice(found, 4)
        matmul = "b.cuda.matmul.fp32_precision"
        assert watched[matmul] == plain[matmul], pair
        assert [key for key in plain if watched[key] == "raises" != plain[key]] == [], pair
        assert probed == watched | {"coarse in a probe": False}, pair
        assert not forbidden["coarse()"] and "raises" not in forbidden.values(), pair
        if pair == ("pass", "pass"):
            assert (plain["coarse()"], watched["coarse()"]) == (True, False)


@pytest.mark.parametrize(
    ("tf32", "given", "expected"),
    [("off", None, "ieee"), ("on", None, None), ("off", "tf32", "tf32"), ("never", "tf32", "ieee")],
)
def test_triton_starts_without_tf32_and_only_a_case_may_say_otherwise(monkeypatch, tf32, given, expected):
    for name in ("reuse_freed_memory", "make_repeatable", "Kernels", "tf32.set_tf32", "tf32.keep_cudnn_flag_readable"):
        monkeypatch.setattr(f"convcheck.observe.start.{name}", lambda *args, **kwargs: None)
    variables = {"TRITON_F32_DEFAULT": given} if given else {}
    monkeypatch.setattr("os.environ", variables)
    apply_numerics(Numerics(tf32=tf32))
    assert variables.get("TRITON_F32_DEFAULT") == expected
