"""A cached value is reused only if all of its inputs are unchanged, and a corrupt entry is recomputed."""

import json
import shutil
import sys

import pytest
import tiny_models
import torch

from vlarmor.attacks import Attack
from vlarmor.attacks.text.masked_lm import MaskedLm
from vlarmor.models import hash_weights, load_model
from vlarmor.models.embeddings import Embedder
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import generate

CAPTIONS = ["quiz on the left", "one two three four five six seven eight nine"]
USER_MODEL = """
from tiny_models import BagOfBytes, build_seeded_model
from caption_limits import MAX_WORDS

class Truncating(BagOfBytes):
    def embed_texts(self, captions, layers):
        return super().embed_texts([" ".join(caption.split()[:MAX_WORDS]) for caption in captions], layers)

def build():
    return build_seeded_model(Truncating)
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load_user_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "user_model.py").write_text(USER_MODEL)

    def load_with_limit(max_words):
        (tmp_path / "caption_limits.py").write_text(f"MAX_WORDS = {max_words}")
        monkeypatch.delitem(sys.modules, "caption_limits", raising=False)
        return load_model(f"python:{tmp_path / 'user_model.py'}:build")

    return load_with_limit


def embed_captions(model):
    return Embedder(model, hash_weights(model)).embed_texts(CAPTIONS)


def swap_tokens(directory):
    """Exchange the ids of two tokens that occur in CAPTIONS and not in the fixed probe caption."""
    tokenizer = json.loads((path := directory / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["q"], vocabulary["v"] = vocabulary["v"], vocabulary["q"]
    path.write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("family", [name for name in [*tiny_models.FAMILIES, "fused_towers"] if name != "custom"])
def test_embedder_caches_every_built_in_family(get_model_spec, family, cache_directory):
    model = load_model(get_model_spec(family))
    model.encode_texts(CAPTIONS, layers=True)
    assert torch.equal(embed_captions(model), embed_captions(load_model(get_model_spec(family))))
    assert len(list(cache_directory.glob("embeddings/*"))) == 1


def test_embedder_does_not_cache_user_model(load_user_model, cache_directory):
    assert not torch.equal(embed_captions(load_user_model(77)), embed_captions(load_user_model(7)))
    assert not cache_directory.exists()


def test_changed_tokenizer_invalidates_cache_and_shards(pairs, tmp_path):
    spec = tiny_models.write_clip(tmp_path / "clip")
    before = embed_captions(load_model(spec))
    generate(spec, pairs, tmp_path / "shards", "noise")
    swap_tokens(tmp_path / "clip")
    assert not torch.equal(before, embed_captions(load_model(spec)))
    with pytest.raises(VlarmorError, match="tokenizer was"):
        generate(spec, pairs, tmp_path / "shards", "noise")


def test_generate_rejects_resume_after_user_code_changes(load_user_model, pairs, tmp_path):
    for _ in range(2):
        generate(load_user_model(77), pairs, tmp_path / "shards", "noise")
    with pytest.raises(VlarmorError, match="model code was"):
        generate(load_user_model(7), pairs, tmp_path / "shards", "noise")


def test_changed_masked_lm_invalidates_gate_calibration(
    clip, make_attack_settings, masked_lm, pool, cache_directory, tmp_path
):
    directory = shutil.copytree(masked_lm, tmp_path / "masked_lm")
    settings = make_attack_settings(cfsa={"tau": None, "calibration_size": 2}, steps=1, masked_lm=str(directory))
    first = Attack(clip, settings, pool)
    assert first.resolve_cfsa().tau == Attack(clip, settings, pool).resolve_cfsa().tau
    assert len(list(cache_directory.glob("gates/*"))) == 1
    language_model = MaskedLm(str(directory), 1, clip.device, clip.dtype).model
    language_model.cls.predictions.bias.add_(1)
    language_model.save_pretrained(directory)
    assert Attack(clip, settings, pool).resolve_cfsa().calibrated and len(list(cache_directory.glob("gates/*"))) == 2


@pytest.mark.parametrize("corrupt", [lambda content: content[:50], lambda content: content[:-1] + b"!", lambda _: b""])
def test_embedder_recomputes_corrupt_cache_entry(clip, cache_directory, corrupt, capsys):
    expected = embed_captions(clip)
    (entry,) = cache_directory.glob("embeddings/*")
    entry.write_bytes(corrupt(content := entry.read_bytes()))
    assert torch.equal(embed_captions(clip), expected) and entry.read_bytes() == content
    assert "computed again" in capsys.readouterr().err


def test_embedder_warns_if_cache_is_unwritable(clip, cache_directory, capsys):
    cache_directory.write_text("a file in place of the directory")
    assert len(embed_captions(clip)) == 2 and "could not be written" in capsys.readouterr().err
