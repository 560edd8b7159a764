"""The `hf:` adapters, including BLIP, against transformers itself."""

import json

import pytest
import tiny_models
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize
from torch.testing import assert_close

from vlarmor.models import export_model, load_model
from vlarmor.runtime.errors import VlarmorError

CAPTIONS = ["a dog", "two cats sleep on a mat.", "red bus", "snow"]


@pytest.fixture(params=["source", "export"])
def model_and_directory(request, family, get_model_spec, tmp_path):
    """The vlarmor model, and a directory from which transformers loads the same weights."""
    model = load_model(get_model_spec(family), "cpu")
    return model, export_model(model, tmp_path / "out", {}) if request.param == "export" else get_model_spec(family)[3:]


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("family", ["clip", "siglip", "siglip2"])
def test_dual_encoders_match_transformers_embeddings(family, model_and_directory, rgb_images):
    model, directory = model_and_directory
    if family == "siglip2":  # The library keeps the aspect ratio, whereas the canvas is square.
        rgb_images = [image.crop((0, 0, min(image.size), min(image.size))) for image in rgb_images]
    processor, reference = (
        auto.from_pretrained(directory) for auto in (transformers.AutoProcessor, transformers.AutoModel)
    )
    padding = {"padding": "max_length", "max_length": reference.config.text_config.max_position_embeddings}
    images = processor.image_processor(rgb_images, return_tensors="pt")
    expected = reference(**images, **processor.tokenizer(CAPTIONS, return_tensors="pt", **padding))
    assert_close(model.encode_images(model.preprocess.canvas(rgb_images)).embedding, expected.image_embeds)
    assert_close(model.encode_texts(CAPTIONS).embedding, expected.text_embeds)
    assert_close(model.logit_scale(), reference.logit_scale.exp().squeeze())


@pytest.mark.parametrize("family", ["blip"])
def test_blip_matches_transformers_scores_with_enc_token(model_and_directory, rgb_images):
    model, directory = model_and_directory
    reference, report = transformers.BlipForImageTextRetrieval.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    processor = transformers.AutoProcessor.from_pretrained(directory)
    inputs = processor(images=rgb_images, text=CAPTIONS, return_tensors="pt", padding=True)
    images, texts = model.encode_images(model.preprocess.canvas(rgb_images)), model.encode_texts(CAPTIONS)
    cosine, logits = images.embedding @ texts.embedding.T, model.fuse(images, texts).match_logits
    expected = reference(**inputs, use_itm_head=False)
    assert_close(cosine, expected.itm_score)
    assert_close(texts.embedding, normalize(reference.text_proj(expected.question_embeds[:, 0])))
    assert not torch.allclose(logits, reference(**inputs).itm_score, atol=1e-2)
    inputs["input_ids"][:, 0] = reference.config.text_config.vocab_size - 1
    assert_close(logits, reference(**inputs).itm_score)
    assert_close(model.rerank_score(logits, cosine.diag()), logits[:, 1] + cosine.diag())


def test_blip_uses_configured_match_token(tmp_path):
    spec = tiny_models.write_blip(tmp_path)
    update_json(tmp_path / "config.json", match_token_id=2)
    model, reference = load_model(spec, "cpu"), transformers.BlipForImageTextRetrieval.from_pretrained(tmp_path)
    pixels = torch.rand(1, 3, 48, 48)
    expected = reference(model.tokenizer(["a dog"], return_tensors="pt").input_ids, model.preprocess(pixels)).itm_score
    assert_close(model.fuse(model.encode_images(pixels), model.encode_texts(["a dog"])).match_logits, expected)


def test_siglip_lowercases_and_clip_trims_padding(get_model_spec):
    upper, lower = load_model(get_model_spec("siglip"), "cpu").encode_texts(["A Dog", "a dog"]).embedding
    assert_close(upper, lower)
    assert load_model(get_model_spec("clip"), "cpu").encode_texts(["a dog"], layers=True).layers[0].shape[1] == 6


def test_preprocess_resizes_before_crop_and_preserves_canvas(tmp_path, rgb_images):
    spec = tiny_models.write_clip(tmp_path)
    update_json(tmp_path / "preprocessor_config.json", size=37, crop_size=32)
    preprocess, reference = (
        load_model(spec, "cpu").preprocess,
        transformers.AutoImageProcessor.from_pretrained(tmp_path),
    )
    canvas = preprocess.canvas(rgb_images)
    assert_close(preprocess(canvas / 255), reference(rgb_images, return_tensors="pt").pixel_values)
    assert torch.equal(preprocess.canvas([Image.fromarray(canvas[0].permute(1, 2, 0).numpy())]), canvas[:1])


def test_load_model_reports_unsupported_model_type(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(VlarmorError, match="is a 'bert' model"):
        load_model(f"hf:{tmp_path}")


def test_load_model_does_not_execute_remote_code(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "user_model", "auto_map": {"AutoConfig": "user_model.Config"}}'
    )
    (tmp_path / "user_model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(VlarmorError, match="custom code"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()
