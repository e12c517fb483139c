import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "xla"))
    torch.manual_seed(0)
    # The back end changes these two for the whole process.
    with torch._dynamo.config.patch(suppress_errors=False, fail_on_recompile_limit_hit=False):
        yield
    torch._dynamo.reset()
