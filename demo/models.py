"""The compact demo models, trained on the embedded scenes on first use."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
import transformers
from torch import Tensor

from ..attacks.text.masked_lm import MaskedLm
from ..data.pairs import Pairs
from ..models.adapters.albef import Albef, AlbefConfig
from ..models.adapters.dual_encoder import TowerModel
from ..models.base import RetrievalModel
from ..models.demo_names import COMPACT_ALBEF, COMPACT_CNN, COMPACT_LM, DEMO_MODELS, resolve_demo_model
from ..models.loading import load_model
from ..models.preprocess import Preprocess
from ..models.settings import TowerSettings
from ..runtime.distributed import get_distributed_state, run_on_main_process
from ..runtime.errors import VlarmorError
from ..runtime.files import atomic_write
from ..runtime.job_scope import call_once_per_job
from ..runtime.logging import get_logger
from ..runtime.storage import remove_path
from ..training.contrastive import iter_shuffled_batches, train_contrastive
from ..training.schedule import Schedule
from ..training.settings import ContrastiveSettings, TrainSettings
from ..training.trainer import run_training_loop
from .dataset import CELL_SIZE, IMAGE_SIZE, load_scenes

logger = get_logger(__name__)

_MAX_TOKENS = 24
_GLOBAL_BATCH_SIZE = 64


def _get_per_rank_batch_size() -> int:
    """Divide the global batch between ranks, so that the rank count does not change the number of training steps."""
    return max(1, _GLOBAL_BATCH_SIZE // get_distributed_state().num_processes)


def _build_tokenizer(pairs: Pairs) -> Any:
    """Return a WordPiece tokenizer with the words of `pairs`, their prefixes and suffixes, and single letters.

    A misspelled word splits into subwords, as it does in a pretrained tokenizer.
    """
    words = sorted({word for caption in pairs.captions for word in re.findall(r"\w+|,", caption)})
    splits = [(word[:index], word[index:]) for word in words for index in range(1, len(word))]
    splits += zip(ascii_lowercase, ascii_lowercase, strict=True)
    pieces = [*words, *(prefix for prefix, _ in splits), *(f"##{suffix}" for _, suffix in splits)]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, model_max_length=512)


def _build_bert_config(tokenizer: Any, layer_count: int) -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": layer_count}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertConfig.from_dict({"vocab_size": len(tokenizer), **sizes, **dropout})


def _train_from_scratch(model: RetrievalModel, pairs: Pairs, output_directory: Path, epochs: int, lr: float) -> None:
    settings = ContrastiveSettings(
        epochs=epochs, batch_size=_get_per_rank_batch_size(), lr=lr, captions_per_image=1, frozen=()
    )
    train_contrastive(model, pairs, output_directory, settings, "fp32")


def _train_albef(pairs: Pairs, output_directory: Path) -> None:
    tokenizer = _build_tokenizer(pairs)
    config = AlbefConfig(
        image_size=IMAGE_SIZE,
        patch_size=CELL_SIZE,
        vision_width=64,
        vision_layers=2,
        vision_heads=4,
        text_width=64,
        text_layers=4,
        text_heads=4,
        fusion_layer=2,
        vocab_size=len(tokenizer),
        max_positions=_MAX_TOKENS,
        max_tokens=_MAX_TOKENS,
        embed_dim=64,
        rerank_depth=8,
        rerank_adds_cosine=30.0,  # A matching head that is trained this briefly ranks worse than the cosine.
    )
    model = Albef(config, tokenizer)
    model.name = COMPACT_ALBEF
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            # BERT's std of 0.02 suits width 768. At width 64 it gives near-zero activations and slow convergence.
            torch.nn.init.normal_(module.weight, std=module.in_features**-0.5)
    _train_from_scratch(model, pairs, output_directory, epochs=5, lr=1.5e-3)


def _train_cnn(pairs: Pairs, output_directory: Path) -> None:
    tokenizer = _build_tokenizer(pairs)
    resnet_config = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic"}
    resnet_config["downsample_in_first_stage"] = True
    image_encoder = transformers.ResNetModel(transformers.ResNetConfig.from_dict(resnet_config))
    text_encoder = transformers.BertModel(_build_bert_config(tokenizer, layer_count=1), add_pooling_layer=False)
    settings = TowerSettings(
        image="a small ResNet",
        text="a small BERT",
        image_size=IMAGE_SIZE,
        max_tokens=_MAX_TOKENS,
        embed_dim=64,
        dropout=0,
    )
    model = TowerModel(settings, image_encoder, text_encoder, tokenizer, Preprocess((IMAGE_SIZE, IMAGE_SIZE)))
    model.name = COMPACT_CNN
    _train_from_scratch(model, pairs, output_directory, epochs=2, lr=4e-3)


def _train_masked_lm(pairs: Pairs, output_directory: Path) -> None:
    tokenizer = _build_tokenizer(pairs)
    model = transformers.BertForMaskedLM(_build_bert_config(tokenizer, layer_count=1))
    # Random replacement is as frequent as masking, which trains the model to predict alternatives for an unmasked
    # word. The attack queries it that way.
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mask_replace_prob=0.4, random_replace_prob=0.4)

    def compute_losses(caption_indices: list[int]) -> dict[str, Tensor]:
        batch = collate([tokenizer(pairs.captions[index]) for index in caption_indices])
        return {"masked_lm": model(**{key: value.to(model.device) for key, value in batch.items()}).loss}

    def save_model() -> None:
        with atomic_write(output_directory) as temporary_directory:
            model.save_pretrained(temporary_directory)
            tokenizer.save_pretrained(temporary_directory)

    settings = TrainSettings(batch_size=_get_per_rank_batch_size(), lr=5e-3)
    iter_batches = partial(iter_shuffled_batches, len(pairs.captions), settings)
    run_training_loop(model, compute_losses, iter_batches, Schedule(300), settings, f"Training {COMPACT_LM}", "fp32")
    run_on_main_process(save_model)


_TRAINERS: dict[str, Callable[[Pairs, Path], None]] = {
    COMPACT_ALBEF: _train_albef,
    COMPACT_CNN: _train_cnn,
    COMPACT_LM: _train_masked_lm,
}


def _delete_if_damaged(name: str, directory: Path) -> None:
    """Delete `directory`, which caches the demo model `name`, if it does not load."""
    try:
        if name == COMPACT_LM:
            MaskedLm(name, 1, torch.device("cpu"), torch.float32)
        else:
            load_model(name, "cpu")
    except VlarmorError as error:
        logger.warning(f"The cached {name} is damaged, so it is deleted and retrained: {error}")
        remove_path(directory)


def _validate_cached_model(name: str) -> bool:
    """Return whether the demo model `name` is cached, after deleting a damaged copy. It is loaded once per job."""
    if (directory := Path(resolve_demo_model(name))).exists():
        call_once_per_job(_delete_if_damaged, name, directory)
    return directory.exists()


def train_demo_model_if_missing(name: str) -> None:
    """Train and cache the demo model `name` if it is missing or damaged. Any other `name` is ignored.

    Every rank must call this. Training reseeds torch's global generator.
    """
    if name in DEMO_MODELS and not run_on_main_process(lambda: _validate_cached_model(name)):
        logger.info(f"{name} is not in the cache; training it once.")
        torch.manual_seed(0)
        _TRAINERS[name](load_scenes("train"), Path(resolve_demo_model(name)))
