"""A tensor that is kept on disk comes back the same by every way of reading it."""

import pytest
import torch

from fuselab.judge import storage


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("size", [0, 7, 20, 23, 61])
def test_a_kept_tensor_is_read_back_whole_or_in_chunks(tmp_path, monkeypatch, device, dtype, size):
    monkeypatch.setattr(storage, "CHUNK", {"cpu": 20, "cuda": 20})
    monkeypatch.setattr(storage, "STAGED", ("cpu", "cuda"))
    tensor = torch.randn(1, size, device=device).relu().to(dtype)
    kept = storage.keep(tensor, tmp_path)
    assert torch.equal(storage.load_on(kept, device), tensor)
    assert torch.equal(torch.cat(list(storage.chunks_on(kept, tensor.device))), tensor[0])
