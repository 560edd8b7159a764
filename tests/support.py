"""Builders and helpers that several test directories share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tiny_models import ENCODER_CONFIG, build_bert_tokenizer, build_seeded_model

from vlarmor.data.pairs import Pairs
from vlarmor.defense import HardenSettings
from vlarmor.demo.dataset import load_scenes
from vlarmor.models import export_model
from vlarmor.models.adapters.dual_encoder import build_towers
from vlarmor.models.settings import TowerSettings

ROOT = Path(__file__).parents[1]
WORDS = [
    *("red", "orange", "yellow", "green", "blue", "purple", "white", "black", "sand", "stone", "moss", "water"),
    *("circle", "square", "triangle", "star", "bar", "pillar", "dog", "cat", "runs", "grass", "犬", "猫"),
]


def write_masked_lm(directory):
    """Write a random masked LM to `directory`. Its vocabulary includes tokens that must never be proposed."""
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "and",
        "a",
        "with",
        "##ing",
        "##s",
        ",",
        "x",
        "000",
        *WORDS,
    ]
    tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    config = transformers.BertConfig(vocab_size=len(tokens), **ENCODER_CONFIG)
    build_seeded_model(lambda: transformers.BertForMaskedLM(config)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def write_judge(directory, labels=("contradiction", "entailment", "neutral")):
    """Write a random NLI model with `labels` to `directory`. Its predictions vary between sentence pairs."""
    tokenizer = build_bert_tokenizer()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), id2label=dict(enumerate(labels)), initializer_range=1.0, **ENCODER_CONFIG
    )
    build_seeded_model(lambda: transformers.BertForSequenceClassification(config)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def write_tower_pair(directory, image="vit"):
    """Write an `image` encoder and a text encoder in transformers format, and return their TowerSettings values."""
    build_image_encoder = {
        "vit": lambda: transformers.ViTModel(transformers.ViTConfig(image_size=48, patch_size=8, **ENCODER_CONFIG)),
        "dinov2": lambda: transformers.Dinov2Model(
            transformers.Dinov2Config(image_size=48, patch_size=8, **ENCODER_CONFIG)
        ),
        "resnet": lambda: transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
    }[image]
    build_seeded_model(build_image_encoder).save_pretrained(directory / "image")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory / "image")
    tokenizer = build_bert_tokenizer()
    config = transformers.BertConfig(vocab_size=len(tokenizer), **ENCODER_CONFIG)
    build_seeded_model(lambda: transformers.BertModel(config)).save_pretrained(directory / "text")
    tokenizer.save_pretrained(directory / "text")
    sizes = {"image_size": 32, "grid": 2, "embed_dim": 16, "max_tokens": 64}
    return {"image": str(directory / "image"), "text": str(directory / "text"), **sizes}


def write_towers(directory, **overrides):
    """Export a tiny tower model, with the TowerSettings `overrides`, under `directory` and return its spec."""
    settings = TowerSettings(**write_tower_pair(directory), **overrides)
    return export_model(build_seeded_model(lambda: build_towers(settings)), directory / "model", {})


def make_pairs_with_captions(*caption_lists):
    """Return Pairs of validation scenes with the given `caption_lists`, one list per image."""
    scenes = load_scenes("val")
    return Pairs.from_items(
        "test", ((scenes.names[i], scenes.images[i], captions) for i, captions in enumerate(caption_lists))
    )


def write_annotations(directory, pairs):
    """Write `pairs` to `directory` in ALBEF's layout, and return the path of the annotation file."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, image in zip(pairs.names, pairs.images, strict=True):
        (directory / name).write_bytes(image.read())
    records = [{"image": name, "caption": pairs.get_captions(i)} for i, name in enumerate(pairs.names)]
    (directory / "captions.json").write_text(json.dumps(records))
    return str(directory / "captions.json")


def run_program(name, *arguments, cwd=ROOT, **environment):
    """Run the executable `name` of this Python environment on the CPU, and return the CompletedProcess."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("ACCELERATE_")}
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    variables = inherited | {"CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"} | environment
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600, check=False)


def make_train_settings(**overrides):
    """Return HardenSettings for a short run on tiny models, with `overrides` applied."""
    return HardenSettings(**{"epochs": 2, "batch_size": 4, "lr": 1e-3, **overrides})


def find_changed_tensors(before, after):
    """Return the state_dict keys whose tensors differ between the models `before` and `after`."""
    previous_state = before.state_dict()
    return {key for key, tensor in after.state_dict().items() if not torch.equal(tensor, previous_state[key])}
