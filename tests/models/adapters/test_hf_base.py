"""Strict loading: a missing or unused tensor is an error."""

import json
import shutil

import peft
import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM, CLIPModel

from vlarmor.models import export_model, load_model
from vlarmor.models.adapters.hf_base import load_pretrained_strict
from vlarmor.runtime.errors import VlarmorError


@pytest.fixture
def peft_model(tmp_path):
    """A CLIP model with an unmerged LoRA adapter, which is saved beside its base weights in tmp_path/clip."""
    tiny_models.write_clip(tmp_path / "clip")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    network = peft.get_peft_model(CLIPModel.from_pretrained(tmp_path / "clip"), config).eval()
    network.save_pretrained(tmp_path / "clip")
    return network


@pytest.mark.parametrize("name", ["vision_model.encoder.layers.0.self_attn.q_proj.lora_A", "adapter.weight"])
def test_load_model_reports_unused_tensor(edit_tensors, tmp_path, name):
    spec = tiny_models.write_clip(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {name: torch.ones(2)})
    with pytest.raises(VlarmorError, match=f"does not use 1 tensors: {name}"):
        load_model(spec)


def test_load_pretrained_strict_allows_other_heads_but_not_unused_layers(edit_tensors, masked_lm, tmp_path):
    directory = shutil.copytree(masked_lm, tmp_path / "lm")
    heads = {"bert.pooler.dense.bias": torch.ones(32), "cls.seq_relationship.bias": torch.ones(2)}
    edit_tensors(directory / "model.safetensors", lambda tensors: tensors | heads)
    config = load_pretrained_strict(AutoModelForMaskedLM, str(directory)).config.to_dict()
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(VlarmorError, match=r"does not use .* bert\.encoder\.layer\.1\."):
        load_pretrained_strict(AutoModelForMaskedLM, str(directory))


def test_peft_adapter_is_merged_and_exported_with_base_model(peft_model, tmp_path):
    pixels = torch.rand(1, 3, 32, 32, generator=torch.manual_seed(0))
    model = load_model(export_model(load_model(tmp_path / "clip"), tmp_path / "out"))
    expected = peft_model.get_image_features(pixel_values=model.preprocess(pixels)).pooler_output
    assert_close(model.encode_images(pixels).features, expected, atol=1e-4, rtol=1e-4)
    assert not list((tmp_path / "out").glob("adapter*"))


@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.safetensors"])
def test_load_model_reports_missing_tensor_with_peft_adapter(peft_model, edit_tensors, tmp_path, file):
    edit_tensors(tmp_path / "clip" / file, lambda tensors: dict(sorted(tensors.items())[1:]))
    with pytest.raises(VlarmorError, match="missing"):
        load_model(tmp_path / "clip")


@pytest.mark.parametrize("replacement", [{}, {"text_projection.weight": torch.ones(3, 3)}])
def test_load_model_reports_missing_or_mismatched_tensor(tmp_path, replacement):
    spec = tiny_models.write_clip(tmp_path)
    state = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    del state["text_projection.weight"]
    save_file(state | replacement, tmp_path / "model.safetensors")
    with pytest.raises(VlarmorError, match=r"would be random: text_projection\.weight"):
        load_model(spec)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "config.json"),
        ("model.safetensors", "model.safetensors"),
        ("preprocessor_config.json", "image processor"),
        ("tokenizer.json", "tokenizer"),
    ],
)
def test_load_model_reports_missing_file(tmp_path, file, message):
    spec = tiny_models.write_clip(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(VlarmorError, match=message):
        load_model(spec)
