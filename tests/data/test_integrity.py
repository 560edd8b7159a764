import pytest
import torch

from vlarmor.data import integrity, pairs_of
from vlarmor.data.integrity import hash_images
from vlarmor.data.leakage import refuse_overlap


def make_pairs(seed):
    return pairs_of(torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(seed)), ["An image"])


def test_summarize_images_does_not_decode_cached_images(monkeypatch):
    train, test = make_pairs(30), make_pairs(31)
    assert (len(hash_images(train)), len(hash_images(test))) == (len(train), len(test))
    monkeypatch.setattr(integrity, "open_image", lambda source: pytest.fail("decoded again"))
    refuse_overlap(train, test)
