"""ALBEF against outputs of the authors' model.

albef_reference/ contains that model's keys, and its float32 outputs for the weights and pixels defined below.
"""

import json
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
import torch
from tiny_models import build_tiny_albef
from torch.testing import assert_close
from transformers import BertTokenizer

from vlarmor.models import Albef, AlbefConfig

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "albef_reference"
EXPECTED = json.loads((REFERENCE_DIRECTORY / "expected.json").read_text())
WORD_PIECES = [
    "[CLS] a dog runs across the grass",
    "[CLS] two snow ##board ##ers in red jackets ride a chair ##lift above a frozen lake",
    "[CLS] a very long capt ##ion about a crowded street market",
]


def read_reference_shapes():
    rows = [line.split("\t") for line in (REFERENCE_DIRECTORY / "state_dict.tsv").read_text().splitlines()[1:]]
    return {key: tuple(int(side) for side in shape.split(",") if side) for key, shape, _ in rows}


def generate_weight(key, shape):
    values = 0.04 * np.random.RandomState(crc32(key.encode())).standard_normal(shape)
    return torch.tensor(values + ("norm" in key.lower() and key.endswith(".weight")), dtype=torch.float32)


@pytest.fixture
def official_model():
    """The official architecture without storage, and the part of BERT's vocabulary that the captions use."""
    id_to_token = {0: "[PAD]", 100: "[UNK]", 102: "[SEP]", 103: "[MASK]"}
    for pieces, ids in zip(WORD_PIECES, EXPECTED["input_ids"], strict=True):
        id_to_token |= zip(ids, pieces.split(), strict=False)
    tokenizer = BertTokenizer(vocab={id_to_token.get(i, f"[unused{i}]"): i for i in range(30522)})
    with torch.device("meta"):
        return Albef(AlbefConfig(), tokenizer)


@torch.no_grad()
def test_albef_matches_reference_outputs(official_model):
    state = {key: generate_weight(key, tuple(tensor.shape)) for key, tensor in official_model.state_dict().items()}
    official_model.eval().load_state_dict(state | {"temp": torch.tensor(0.07)}, assign=True)
    ids, mask = official_model.tokenize(EXPECTED["captions"])
    assert [row[is_token].tolist() for row, is_token in zip(ids, mask, strict=True)] == EXPECTED["input_ids"]

    pixels = torch.tensor(np.random.RandomState(crc32(b"pixels")).randint(0, 256, (2, 3, 384, 384)) / 255)
    images, texts = official_model.encode_images(pixels), official_model.encode_texts(EXPECTED["captions"])
    fused = official_model.fuse(images, texts[[0, 1, 2] * 2], torch.tensor([0, 0, 0, 1, 1, 1]))
    actual = {
        "image_embedding_first16": images.embedding[:, :16],
        "text_embedding_first16": texts.embedding[:, :16],
        "cosine_image_by_caption": images.embedding @ texts.embedding.T,
        "itm_logits_image_by_caption": fused.match_logits.view(2, 3, 2),
        "fusion_cls_first8_image_by_caption_by_layer": torch.stack(fused.layers, 1)[:, :, 0, :8].reshape(2, 3, 6, 8),
    }
    assert_close(actual, {name: torch.tensor(EXPECTED[name]) for name in actual}, atol=1e-4, rtol=0)


def test_export_has_reference_keys_except_queues(official_model, tmp_path):
    zero_state = {key: torch.zeros(()).expand(tensor.shape) for key, tensor in official_model.state_dict().items()}
    official_model.load_state_dict(zero_state, assign=True)
    official_model.export(tmp_path)
    saved_shapes = {key: tuple(tensor.shape) for key, tensor in torch.load(tmp_path / "albef.pth")["model"].items()}
    assert saved_shapes == {key: shape for key, shape in read_reference_shapes().items() if "queue" not in key}


def test_tokenize_cleans_captions_like_reference():
    ids, _ = build_tiny_albef().tokenize(["A <person>'s T-shirt,  red/blue (new)!", "a persons t shirt red blue new"])
    assert torch.equal(ids[0], ids[1])
