"""How the libraries are asked about the GPUs."""

import time
from types import SimpleNamespace

import pytest

from convcheck.core.errors import UsageError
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


def test_an_amd_gpu_is_named_if_torch_is_built_for_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_device_files", list)
    monkeypatch.setattr(hardware, "_AMD_DEVICE_FILE", tmp_path)
    spec = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda name: spec)
    assert hardware.detect("auto").unusable == []

    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libtorch_hip.so").touch()
    found = hardware.detect("auto")
    assert (found.device, ["ROCm" in x for x in found.unusable], hardware.detect("cpu").unusable) == ("cpu", [True], [])
    with pytest.raises(UsageError, match="ROCm"):
        hardware.detect("cuda")
