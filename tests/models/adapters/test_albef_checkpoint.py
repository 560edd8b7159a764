"""Loading the checkpoint formats of ALBEF, TCL and LAVIS."""

import argparse
import collections
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny_models import build_tiny_albef
from torch.testing import assert_close

from vlarmor.models import export_model, hash_weights, load_model
from vlarmor.runtime.errors import VlarmorError


@pytest.fixture
def state(tmp_path):
    """The weights of a tiny model whose config and tokenizer are in tmp_path."""
    model = build_tiny_albef()
    model.export(tmp_path)
    return dict(model.state_dict())


def save_checkpoint(tmp_path, checkpoint, name="weights.pth", **options):
    torch.save(checkpoint, tmp_path / name, **options)
    return tmp_path / name


class AttrDict(dict):
    pass


class FileCreatingPayload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def to_pretraining_checkpoint(state):
    renamed = {key.replace("text_encoder.", "text_encoder.bert."): tensor for key, tensor in state.items()}
    config = AttrDict(args=argparse.Namespace(lr=np.float64(1e-4)), betas=np.ones(2), out=Path("out"))
    return {
        "model": renamed | {"text_encoder.cls.predictions.bias": torch.ones(3), "text_queue": torch.ones(2, 2)},
        "optimizer": {"state": collections.defaultdict(dict, {0: {"exp_avg": torch.ones(2)}})},
        "config": config,
    }


CHECKPOINT_FORMATS = {
    "bare": lambda state: state,
    "distributed": lambda state: {"model": {f"module.{key}": tensor for key, tensor in state.items()}},
    "momentum copies": lambda state: {"model": state | {"vision_proj_m.weight": torch.ones(16, 48)}},
    "pre-training": to_pretraining_checkpoint,
}


@pytest.mark.parametrize("checkpoint_format", CHECKPOINT_FORMATS)
def test_load_model_reads_same_weights_from_every_format(checkpoint_format, state, tmp_path):
    assert hash_weights(
        load_model(f"albef:{save_checkpoint(tmp_path, CHECKPOINT_FORMATS[checkpoint_format](state))}")
    ) == hash_weights(build_tiny_albef())


def test_load_model_reads_safetensors(state, tmp_path):
    save_file(state, file := tmp_path / "weights.safetensors")
    assert hash_weights(load_model(f"tcl:{file}")) == hash_weights(build_tiny_albef())


def test_load_model_reads_legacy_torch_format_only_if_torch_reads_it_safely(state, tmp_path):
    file = save_checkpoint(tmp_path, state, _use_new_zipfile_serialization=False)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(VlarmorError, match=r"before PyTorch 1\.6"):
            load_model(f"tcl:{file}")
    else:
        assert hash_weights(load_model(f"tcl:{file}")) == hash_weights(build_tiny_albef())


def test_load_model_does_not_execute_pickled_call(state, tmp_path):
    load_model(f"albef:{save_checkpoint(tmp_path, {'model': state, 'config': FileCreatingPayload(tmp_path / 'ran')})}")
    assert not (tmp_path / "ran").exists()


def test_load_model_interpolates_position_embeddings_bicubically(state, tmp_path):
    positions = torch.randn(1, 17, 48)
    file = save_checkpoint(tmp_path, state | {"visual_encoder.pos_embed": positions})
    grid = torch.nn.functional.interpolate(positions[:, 1:].mT.unflatten(2, (4, 4)), (6, 6), mode="bicubic")
    expected = torch.cat([positions[:, :1], grid.flatten(2).mT], 1)
    assert_close(load_model(f"albef:{file}", "cpu").visual_encoder.pos_embed, expected)


@pytest.mark.parametrize(("wrap", "expected_size"), [(dict, 32), (to_pretraining_checkpoint, 384)])
def test_load_model_resizes_only_pretraining_checkpoint_to_default_resolution(state, tmp_path, wrap, expected_size):
    config = json.loads((path := tmp_path / "albef_config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key != "image_size"}))
    file = save_checkpoint(tmp_path, wrap(state | {"visual_encoder.pos_embed": torch.randn(1, 17, 48)}))
    assert load_model(f"albef:{file}").preprocess.size == (expected_size, expected_size)


def test_lavis_conventions_are_applied_and_exported(state, tmp_path):
    lavis = load_model(f"lavis:{save_checkpoint(tmp_path, {'model': state})}", "cpu")
    reloaded = load_model(export_model(lavis, tmp_path / "out", {}), "cpu")
    logits, cosine = torch.tensor([[0.0, 2.0]]), torch.tensor([0.5])
    for model in lavis, reloaded:
        ids, _ = model.tokenize(["dog " * 50])
        assert (ids.shape[1], ids[0, -1], model.rerank_score(logits, cosine)) == (35, model.tokenizer.sep_token_id, 2.5)
    assert build_tiny_albef().rerank_score(logits, cosine) == 2


@pytest.mark.parametrize(
    ("name", "metadata"), [("albef_coco_retrieval_lavis.pt", {}), ("best.pth", {"config": {"run": {}, "model": {}}})]
)
def test_load_model_rejects_lavis_file_under_albef_scheme(state, tmp_path, name, metadata):
    with pytest.raises(VlarmorError, match="write lavis: in place of albef:"):
        load_model(f"albef:{save_checkpoint(tmp_path, {'model': state} | metadata, name)}")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda state: {key.replace("text_proj.", "text_proj_m."): tensor for key, tensor in state.items()},
            "lacks 2 .* text_proj.weight",
        ),
        (lambda state: state | {"itm_head.bias": torch.ones(3)}, r"itm_head.bias has shape \(3,\) where \(2,\)"),
        (lambda state: state | {"visual_encoder.blocks.2.norm1.bias": torch.ones(48)}, "another architecture"),
        (lambda state: state | {"adapter.weight": torch.ones(48)}, "ALBEF has no parameter for adapter.weight"),
        (lambda state: {"visual.proj": torch.ones(2)}, "not an ALBEF or TCL checkpoint"),
        (lambda state: torch.nn.Linear(2, 2), "contains no state dict"),
    ],
)
def test_load_model_reports_invalid_tensors(state, tmp_path, corrupt, message):
    with pytest.raises(VlarmorError, match=f"weights.pth: .*{message}"):
        load_model(f"albef:{save_checkpoint(tmp_path, corrupt(state))}")


@pytest.mark.parametrize(
    ("config", "message"),
    [({"image_sise": 32}, "did you mean 'image_size'"), ({"sep": []}, "sep: "), ({"fusion_layer": 12}, "below")],
)
def test_load_model_reports_invalid_config(state, tmp_path, config, message):
    (tmp_path / "albef_config.json").write_text(json.dumps(config))
    with pytest.raises(VlarmorError, match=f"albef_config.json: .*{message}"):
        load_model(f"albef:{tmp_path}")
