"""The open_clip adapter against open_clip itself."""

import json
import shutil

import open_clip
import pytest
import torch
from tiny_models import (
    ENCODER_CONFIG,
    OPEN_CLIP_TEXT,
    OPEN_CLIP_VIT,
    build_bert_tokenizer,
    write_open_clip,
    write_open_clip_vit,
)
from torch.testing import assert_close
from transformers import BertConfig

from vlarmor.models import export_model, hash_weights, load_model
from vlarmor.runtime.errors import VlarmorError

CAPTIONS = ["a dog", "Two cats sleep on a mat (!) today.", "", "very " * 100]
DECODER = OPEN_CLIP_TEXT | {"attn_pooler_heads": 2}
VARIANTS = {
    "vit": {"quick_gelu": True},
    "resnet": {"vision": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "patch_size": None}},
    "rectangular": {"vision": OPEN_CLIP_VIT | {"image_size": [32, 48]}},
    "padded": {"preprocess": {"resize_mode": "longest", "fill_color": 200}},
    "causal tower": {"custom_text": True},
    "like siglip": {
        "custom_text": True,
        "vision": {"timm_model_name": "test_vit", "image_size": 32, "timm_pool": "avg", "timm_proj": "linear"},
        "text": OPEN_CLIP_TEXT | {"no_causal_mask": True, "pool_type": "last"},
        "preprocess": {"resize_mode": "squash", "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.5] * 3},
    },
    "convnext": {"vision": {"timm_model_name": "test_convnext", "image_size": 64, "timm_proj": "linear"}},
    "coca": {
        "custom_text": True,
        "vision": OPEN_CLIP_VIT | {"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True},
        "text": OPEN_CLIP_TEXT | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": DECODER,
    },
    "bert": {},
}


def assert_embeddings_match(model, reference_model, transform, tokenizer, pil_images):
    images = model.encode_images(model.preprocess.canvas(pil_images), layers=True)
    texts = model.encode_texts(CAPTIONS, layers=True)
    pixels = torch.stack([transform(image) for image in pil_images])
    assert_close(images.embedding, reference_model.eval().encode_image(pixels, normalize=True))
    assert_close(texts.embedding, reference_model.encode_text(tokenizer(CAPTIONS), normalize=True))
    assert_close(model.encode_texts(CAPTIONS[:2]).embedding, texts.embedding[:2])
    assert {layer.ndim for layer in images.layers} == {3}
    assert [layer.shape[:2] for layer in texts.layers] == [texts.mask.shape] * 2


@pytest.fixture
def registered_weights(tmp_path, monkeypatch):
    """Tiny and Tiny-quickgelu as built-in architectures, with weights that need QuickGELU under the tag `openai`."""
    write_open_clip_vit(tmp_path)
    config = json.loads((tmp_path / "open_clip_config.json").read_text())["model_cfg"]
    weights = tmp_path / "open_clip_model.safetensors"
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config | {"quick_gelu": False})
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny-quickgelu", config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"openai": {"file": weights, "quick_gelu": True}})
    return weights


def embed_captions(spec):
    return load_model(spec, "cpu").encode_texts(CAPTIONS).embedding


def save_checkpoint(tmp_path, **options):
    """Return the spec of a new model, and a copy of its weights that has no config beside it."""
    spec = write_open_clip(tmp_path / "source", quick_gelu=True, **options)
    (tmp_path / "bare").mkdir()
    return spec, shutil.copy(tmp_path / "source" / "open_clip_model.safetensors", tmp_path / "bare")


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_and_export_match_open_clip_embeddings(variant, tmp_path, rgb_images):
    source, options = tmp_path / "source", VARIANTS[variant]
    if variant == "bert":
        build_bert_tokenizer().save_pretrained(source)
        BertConfig(vocab_size=200, **ENCODER_CONFIG).save_pretrained(source)
        names = {"hf_model_name": str(source), "hf_tokenizer_name": str(source)}
        options = {"text": names | {"hf_pooler_type": "mean_pooler", "hf_proj_type": "linear"}}
    model = load_model(write_open_clip(source, **options), "cpu")
    for directory in source, export_model(model, tmp_path / "out", {}):
        name = f"local-dir:{directory}"
        reference_model, transform = open_clip.create_model_from_pretrained(name)
        assert_embeddings_match(model, reference_model, transform, open_clip.get_tokenizer(name), rgb_images)


def test_encode_texts_trims_padding_of_causal_encoder(get_model_spec):
    model = load_model(get_model_spec("open_clip_vit"), "cpu")
    assert model.encode_texts(["a dog"], layers=True).layers[0].shape[1] == 4


def test_tag_sets_activation_and_export_preserves_it(registered_weights, tmp_path):
    expected = embed_captions(f"open_clip:{tmp_path}")
    assert_close(embed_captions("open_clip:Tiny/openai"), expected)
    assert_close(embed_captions(export_model(load_model("open_clip:Tiny/openai"), tmp_path / "out", {})), expected)


def test_load_model_warns_if_activation_is_ambiguous(registered_weights, tmp_path, capsys):
    expected = embed_captions(f"open_clip:{tmp_path}")
    assert_close(embed_captions(f"open_clip:Tiny-quickgelu/{registered_weights}"), expected)
    assert "Warning" not in capsys.readouterr().err
    assert not torch.allclose(embed_captions(f"open_clip:Tiny/{registered_weights}"), expected, atol=1e-4)
    assert "write open_clip:Tiny-quickgelu/" in capsys.readouterr().err


def test_load_model_rejects_directory_without_weights(registered_weights, tmp_path):
    registered_weights.unlink()
    with pytest.raises(VlarmorError, match="weights"):
        load_model(f"open_clip:{tmp_path}")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("ViT-B16/openai", "did you mean 'ViT-B-16'"),
        ("RN101/opnai", "did you mean 'openai'"),
        ("CLAP-HTSAT-tiny-Roberta-base/laion", "not a contrastive model of images and text"),
    ],
)
def test_load_model_reports_invalid_architecture_or_tag(target, message):
    with pytest.raises(VlarmorError, match=message):
        load_model(f"open_clip:{target}")


def test_load_model_infers_preprocessing_or_requires_tag(registered_weights, tmp_path, monkeypatch):
    tags, (_, file) = {"half": {"mean": (0.5,) * 3, "resize_mode": "squash"}}, save_checkpoint(tmp_path)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny-quickgelu", tags)
    preprocess = load_model(f"open_clip:Tiny-quickgelu/{file}").preprocess
    assert (preprocess.mean, preprocess.fit) == ((0.5,) * 3, "squash")
    tags["zero"] = {"mean": (0.0,) * 3}
    with pytest.raises(VlarmorError, match=r"disagree on it \(half and zero\).*TAG@"):
        load_model(f"open_clip:Tiny-quickgelu/{file}")
    assert load_model(f"open_clip:Tiny-quickgelu/zero@{file}").preprocess.mean == (0.0,) * 3


def test_load_model_preserves_checkpoint_resolution_and_context_length(registered_weights, tmp_path):
    changes = {"vision": OPEN_CLIP_VIT | {"image_size": 48}, "text": OPEN_CLIP_TEXT | {"context_length": 40}}
    spec, file = save_checkpoint(tmp_path, **changes)
    model = load_model(f"open_clip:Tiny-quickgelu/{file}")
    assert model.preprocess.size == (48, 48) and hash_weights(model) == hash_weights(load_model(spec))
    assert_close(embed_captions(export_model(model, tmp_path / "out")), embed_captions(spec))
