"""The digest by which ranks compare tensors. What runs on an accelerator is plain torch, and is tested on the CPU."""

import pytest
import torch

from restpoint._save import digests


@pytest.fixture(params=["host", "condensed", pytest.param("cuda", marks=pytest.mark.gpu)])
def digest(request, monkeypatch):
    monkeypatch.setattr(digests, "_BATCH", 2 * digests._ROW)
    if request.param == "condensed":
        return lambda tensors: [digests._row_sums(batch).tolist() for batch in digests._batches(tensors)]
    device = "cpu" if request.param == "host" else "cuda"
    return lambda tensors: digests.digest_of(tensor.to(device) for tensor in tensors)


def tensors():
    torch.manual_seed(0)
    return [torch.ones(3, dtype=torch.bool), torch.randn(300, 301), torch.zeros(0), torch.randn(7).bfloat16()]


CHANGES = {
    "the last bit": lambda held: held[3].view(torch.int16)[-1:].bitwise_xor_(1),
    "one value": lambda held: held[1][200, 7].add_(1e-3),
    "two signs": lambda held: held[1][0, :4:2].neg_(),
    "every sign": lambda held: held[1].neg_(),
    "two rows swapped": lambda held: held[1][5:7].copy_(held[1][5:7].flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_shows(digest, change):
    changed = tensors()
    assert digest(changed) == digest(tensors())
    CHANGES[change](changed)
    assert digest(changed) != digest(tensors())
