import pytest
import torch

from convcheck.observe.recording.sketches import sketch_direction


def drawn(*shape, seed=0):
    return torch.randint(-999, 1000, shape, generator=torch.Generator().manual_seed(seed)).float()


def test_a_direction_is_the_same_everywhere():
    """Baselines hold these numbers, so no release, of torch or of convcheck, may change them."""
    assert sketch_direction(torch.arange(5000.0))[:3].tolist() == pytest.approx([0.5748, 2.1355, -1.6692], abs=1e-4)


def test_layout_scale_and_autocast_do_not_matter():
    x = drawn(8, 16, 5, 5)
    with torch.autocast("cpu"):
        for same in (x.to(memory_format=torch.channels_last), x.flatten(), x * 1024, x.double(), x.to_sparse()):
            assert torch.allclose(sketch_direction(same), sketch_direction(x), atol=1e-5)


@pytest.mark.parametrize("size", [100, 1021, 300_000])
@pytest.mark.parametrize("constant", [False, True])
def test_projections_keep_distances(size, constant):
    x, term = drawn(size), torch.ones(size) if constant else drawn(size, seed=1)
    gap = sketch_direction(x + 0.05 * term * x.norm() / term.norm()) - sketch_direction(x)
    assert 0.025 < gap.square().mean().sqrt() < 0.08


@pytest.mark.parametrize("size", [0, 7])
def test_nothing_has_no_direction(size):
    assert sketch_direction(torch.zeros(size)).tolist() == [0.0] * 16
