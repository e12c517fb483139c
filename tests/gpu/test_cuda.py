import pytest
import torch

import convcheck
from convcheck.observe.measure import fetch, norms

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("suite", ["smoke", "lm_short", "ddp", "init_order"])
def test_a_baseline_from_a_cpu_serves_a_gpu(suite, tmp_path):
    results = convcheck.run(suite, device="cuda", out=tmp_path)
    assert [(x.name, x.findings, x.reason) for x in results.cases if x.outcome in ("failed", "error")] == []
    assert {x.environment["device"] for x in results.cases if x.environment} == {"cuda"}


def test_fp32_has_no_tf32_and_tf32_is_a_precision_of_its_own(smoke_suite, tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    suite = smoke_suite({"name": "fp32"}, {"name": "tf32", "precision": "tf32"})
    results = convcheck.run(suite, device="cuda", out=tmp_path / "out")
    assert [(x.outcome, x.ran_as) for x in results.cases] == [("passed", "100% fp32"), ("passed", "100% tf32")]


def test_a_steps_measurements_take_one_transfer():
    tensors = {str(at): torch.ones(4, device="cuda") for at in range(50)}
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            fetched = fetch({"gradients": norms(tensors), "updates": norms(tensors)})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (len(waits), fetched["updates"]["49"]) == (1, 2.0)
