from collections import Counter

import torch

from vlarmor.attacks import Attack
from vlarmor.attacks.state import AttackState


def test_attack_encodes_each_caption_once(albef, make_attack_settings, pairs, pool, monkeypatch):
    attack, counts, embed_texts = Attack(albef, make_attack_settings(), pool, "fp32"), Counter(), albef.embed_texts
    assert attack.prepare().miner
    monkeypatch.setattr(
        attack.surrogate, "embed_texts", lambda texts, layers: counts.update(texts) or embed_texts(texts, layers)
    )
    attack(pairs)
    assert len(counts) > 100 and set(counts.values()) == {1}


def test_state_encodes_each_image_once(clip, pairs, monkeypatch):
    state, batch_sizes = AttackState(Attack(clip, "noise", precision="fp32").prepare(), pairs), []
    embed_images = state.model.embed_images
    monkeypatch.setattr(
        state.model,
        "embed_images",
        lambda pixels, layers: batch_sizes.append(len(pixels)) or embed_images(pixels, layers),
    )
    assert state.clean.encode() is state.current.encode() is state.previous.encode()
    state.set_pixels(1 - state.clean.pixels)
    state.replace_images([2], state.clean.pixels[[2]])
    embedding = state.current.encode().embedding
    assert batch_sizes == [4, 4, 1]
    torch.testing.assert_close(embedding, clip.encode_images(state.current.pixels).embedding, atol=1e-4, rtol=0)


def test_negatives_are_set_only_by_mine_negatives(clip, make_attack_settings, pairs, pool):
    state = AttackState(Attack(clip, make_attack_settings("sam-aet", modality="image"), pool).prepare(), pairs)
    assert state.negatives is None and "negatives" not in state.metadata[0]
    state.mine_negatives()
    assert [metadata["negatives"] for metadata in state.metadata] == state.negatives.metadata
