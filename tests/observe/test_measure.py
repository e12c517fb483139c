import mmap
import zlib

import pytest
import torch

from convcheck.observe.measure import digest, sample_evenly


@pytest.mark.parametrize("shape", [(1024, 64), (3072, 3), (5000, 15), (10, 10), (0, 0)])
def test_a_sample_is_bounded_and_covers_every_column(shape):
    columns = torch.arange(shape[1]).expand(shape)
    sample = sample_evenly(columns, 1024)
    assert len(sample) <= 1024
    assert set(sample.tolist()) == set(range(shape[1]))


def test_a_digest_covers_the_end_of_a_tensor_of_over_2_gib():
    # Private pages that are only read take no memory.
    large = torch.frombuffer(mmap.mmap(-1, 2**31 + 8, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    large[-1] = 1
    assert digest([large]) == "cce77c38"  # the CRC-32 of these bytes


def test_a_digest_is_of_the_bytes_in_any_order():
    a, b = torch.tensor([1, 2], dtype=torch.uint8), torch.tensor([[3]], dtype=torch.uint8)
    assert digest([a, torch.zeros(0), b]) == digest([b, a]) == f"{zlib.crc32(bytes([1, 2])) + zlib.crc32(bytes([3])):x}"
