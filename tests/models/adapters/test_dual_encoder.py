import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import write_tower_pair, write_towers
from vlarmor.models import FusionModel, export_model, load_model
from vlarmor.models.adapters.dual_encoder import build_towers
from vlarmor.models.settings import TowerSettings
from vlarmor.runtime.errors import VlarmorError

CAPTIONS = ["a dog", "two snowboarders ride a chairlift"]


@pytest.mark.parametrize("image", ["vit", "dinov2", "resnet"])
@pytest.mark.parametrize("fusion_layers", [0, 2])
def test_exported_towers_match_transformers_at_any_batch_size(tmp_path, rgb_images, image, fusion_layers):
    original = build_towers(TowerSettings(**write_tower_pair(tmp_path, image), fusion_layers=fusion_layers)).eval()
    model = load_model(export_model(original, tmp_path / "model", {}))
    assert isinstance(model, FusionModel) == bool(fusion_layers)

    pixels = model.preprocess.canvas(rgb_images)
    images, texts = model.encode_images(pixels), model.encode_texts(CAPTIONS)
    torch.testing.assert_close(images.embedding, original.encode_images(pixels).embedding)
    torch.testing.assert_close(images.embedding[:1], model.encode_images(pixels[:1]).embedding)
    torch.testing.assert_close(texts.embedding[:1], original.encode_texts(CAPTIONS[:1]).embedding)

    reference_model = transformers.AutoModel.from_pretrained(tmp_path / "model" / "image")
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "image")(pixels, return_tensors="pt")
    states = reference_model(
        **inputs, **({"interpolate_pos_encoding": True} if image == "vit" else {})
    ).last_hidden_state
    torch.testing.assert_close(images.tokens[:, 0], states.mean((2, 3)) if image == "resnet" else states[:, 0])
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "model" / "text")(CAPTIONS[1:], return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(tmp_path / "model" / "text")(**ids).last_hidden_state
    torch.testing.assert_close(texts.tokens[1:], states)


def test_build_towers_rejects_image_encoder_as_text_tower(tmp_path):
    towers = write_tower_pair(tmp_path)
    with pytest.raises(VlarmorError, match="not a plain encoder of input_ids"):
        build_towers(TowerSettings(**towers | {"text": towers["image"]}))


def test_load_model_reports_missing_head_tensor(tmp_path):
    spec, path = write_towers(tmp_path), tmp_path / "model" / "heads.safetensors"
    save_file({key: value for key, value in load_file(path).items() if key != "text_head.linear.weight"}, path)
    with pytest.raises(VlarmorError, match=r"lacks text_head\.linear\.weight"):
        load_model(spec)


def test_load_model_reports_unused_head_tensor(edit_tensors, tmp_path):
    spec = write_towers(tmp_path)
    edit_tensors(tmp_path / "model" / "heads.safetensors", lambda tensors: tensors | {"itm_head.bias": torch.ones(2)})
    with pytest.raises(VlarmorError, match=r"no layer for: itm_head\.bias"):
        load_model(spec)
