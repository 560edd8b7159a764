"""Randomly initialized models of the official sizes. They need no download and cost as much as the real ones."""

import re
from pathlib import Path
from typing import Any

import open_clip
import torch
import transformers

from vlarmor.demo.dataset import load_scenes
from vlarmor.models import Albef, AlbefConfig, RetrievalModel, load_model
from vlarmor.models.adapters.open_clip import OpenClip


def _build_tokenizer() -> transformers.BertTokenizer:
    """Return a tokenizer for the demo captions, with its vocabulary padded to the size of BERT's."""
    words = sorted({word for caption in load_scenes("test").captions for word in re.findall(r"\w+|,", caption)})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokens += [f"##{number}" for number in range(AlbefConfig().vocab_size - len(tokens))]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}, model_max_length=512)


def _name_and_freeze(model: RetrievalModel, name: str) -> RetrievalModel:
    model.name = f"{name} on random weights"
    return model.eval().requires_grad_(False)


def build_albef(small: bool = False, tokenizer: Any = None) -> RetrievalModel:
    """Return ALBEF, with three layers and 64 px images if `small`. The default `tokenizer` knows the demo captions."""
    torch.manual_seed(0)
    config = AlbefConfig(image_size=64, vision_layers=1, text_layers=2, fusion_layer=1) if small else AlbefConfig()
    return _name_and_freeze(Albef(config, tokenizer or _build_tokenizer()), "ALBEF")


def build_blip(directory: Path, tokenizer: Any) -> RetrievalModel:
    """Save BLIP with `tokenizer` into `directory`, and load it from there."""
    torch.manual_seed(0)
    network = transformers.BlipForImageTextRetrieval(transformers.BlipConfig(vision_config={"initializer_range": 0.02}))
    for component in (network, tokenizer, transformers.BlipImageProcessor()):
        component.save_pretrained(directory)
    return _name_and_freeze(load_model(f"hf:{directory}"), "BLIP")


def build_clip(architecture: str) -> RetrievalModel:
    """Return the open_clip model `architecture`, such as `ViT-B-32`. Raise ValueError if open_clip lacks it."""
    if (config := open_clip.get_model_config(architecture)) is None:
        raise ValueError(f"{architecture} is not an open_clip architecture; see open_clip.list_models()")
    torch.manual_seed(0)
    network = open_clip.create_model(architecture, output_dict=True)
    return _name_and_freeze(OpenClip(network, open_clip.get_tokenizer(architecture), config), architecture)


def save_masked_lm(directory: Path, small: bool = False) -> str:
    """Save BERT, with one layer if `small`, into `directory`, and return the value for `attack.masked_lm`."""
    torch.manual_seed(0)
    config = transformers.BertConfig(num_hidden_layers=1 if small else 12)
    transformers.BertForMaskedLM(config).save_pretrained(directory)
    _build_tokenizer().save_pretrained(directory)
    return str(directory)
