"""How the libraries are asked about the GPUs."""

import time

import pytest

from convcheck.runner import hardware


@pytest.mark.parametrize(("error", "asked"), [(None, ["torch", "jax"]), ("no kernel image", ["torch"])])
def test_jax_is_asked_after_torch_has_left_and_only_if_a_gpu_works(monkeypatch, error, asked):
    moments = []

    def ask(library):
        moments.append(library)
        time.sleep(0.05)
        moments.append(library)
        card = {"name": "card", "major": 9, "error": error}
        return {"cards": [card], "cuda": "13.0", "nccl": True} if library == "torch" else {}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(hardware, "_ask", ask)
    monkeypatch.setattr(hardware, "_device_files", lambda: ["a card"])
    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda name: name)
    hardware.detect("auto")
    assert moments == [library for library in asked for _ in range(2)]
