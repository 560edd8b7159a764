"""Contrastive training on clean pairs, which aligns new towers or heads into a retrieval model."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch
from torch import Tensor

from ..data.images import open_image
from ..data.integrity import hash_images
from ..data.pairs import Pairs
from ..models.adapters.dual_encoder import TowerModel
from ..models.base import Encoded, RetrievalModel, l2_normalize
from ..models.fingerprints import hash_inputs
from ..runtime.distributed import get_distributed_state
from ..runtime.errors import VlarmorError
from ..runtime.seeds import derive_seed
from ..runtime.settings import Precision
from ..runtime.storage import StoragePath
from .feature_cache import get_image_features, get_text_features
from .losses import PairLabels, compute_retrieval_losses
from .run_directory import TrainingResult, build_training_record, train_and_export
from .schedule import Schedule
from .settings import ContrastiveSettings, TrainSettings
from .trainer import run_training_loop

IndexEncoder = Callable[[list[int]], Encoded]
"""Encodes the images, or the captions, at the given indices of a data set."""


def iter_shuffled_batches(item_count: int, settings: TrainSettings, first_batch: int) -> Iterator[list[int]]:
    """Yield this rank's part of each batch of indices below `item_count`, from `first_batch` on and without end.

    The indices are reshuffled at each epoch.
    """
    state = get_distributed_state()
    global_batch_size = settings.batch_size * state.num_processes
    epochs = (
        random.Random(derive_seed(settings.seed, epoch)).sample(range(item_count), item_count) for epoch in count()
    )
    indices = islice((index for epoch in epochs for index in epoch), first_batch * global_batch_size, None)
    while True:
        yield list(islice(indices, global_batch_size))[state.process_index :: state.num_processes]


@dataclass(frozen=True)
class _CleanPairLoss:
    """The retrieval losses of a batch of image indices, with up to `captions_per_image` sampled captions each."""

    model: RetrievalModel
    pairs: Pairs
    captions_per_image: int
    encode_images: IndexEncoder
    encode_texts: IndexEncoder

    def __call__(self, image_indices: list[int]) -> dict[str, Tensor]:
        model, pairs = self.model, self.pairs
        indices_per_image: list[list[int]] = [
            (caption_range.start + torch.randperm(len(caption_range))[: self.captions_per_image]).tolist()
            for caption_range in map(pairs.get_caption_range, image_indices)
        ]
        caption_indices = [index for indices in indices_per_image for index in indices]
        labels = PairLabels.from_captions(
            [pairs.keys[index] for index in image_indices],
            [[pairs.captions[index] for index in indices] for indices in indices_per_image],
            [pairs.captions[index] for index in caption_indices],
            model.device,
        )
        text = self.encode_texts(caption_indices)
        return compute_retrieval_losses(model, self.encode_images(image_indices), text, labels, model.logit_scale())


def _build_cached_encoder(model: TowerModel, head: torch.nn.Module, features: Encoded) -> IndexEncoder:
    def move_to_device(tensor: Tensor) -> Tensor:
        return tensor.to(model.device, torch.float32 if tensor.is_floating_point() else None)

    return lambda indices: l2_normalize(head(features[indices].trim_padding().map(move_to_device)))


def _build_encoders(model: RetrievalModel, pairs: Pairs, frozen: tuple[str, ...]) -> tuple[IndexEncoder, IndexEncoder]:
    """Return the image and text encoders. For a tower in `frozen`, only its head runs, on cached features."""

    def encode_images(indices: list[int]) -> Encoded:
        return model.encode_images(model.preprocess.canvas(open_image(pairs.images[index]) for index in indices))

    def encode_texts(indices: list[int]) -> Encoded:
        return model.encode_texts([pairs.captions[index] for index in indices])

    if not frozen:
        return encode_images, encode_texts
    if not isinstance(model, TowerModel):
        raise VlarmorError(f"train.frozen: {model.name} does not consist of separate towers")
    image_encoder, text_encoder, keep_tokens = encode_images, encode_texts, model.fusion_encoder is not None
    if "image" in frozen:
        image_tower = model.image_tower.eval().requires_grad_(False)
        features = get_image_features(image_tower, model.preprocess, pairs, keep_tokens)
        image_encoder = _build_cached_encoder(model, model.image_head, features)
    if "text" in frozen:
        features = get_text_features(model.text_tower.eval().requires_grad_(False), pairs, keep_tokens)
        text_encoder = _build_cached_encoder(model, model.text_head, features)
    return image_encoder, text_encoder


def train_contrastive(
    model: RetrievalModel,
    pairs: Pairs,
    output_directory: StoragePath,
    settings: ContrastiveSettings,
    precision: Precision = "auto",
) -> str:
    """Train `model` in place on the clean `pairs`, export it to `output_directory`, and return the export's spec."""
    state = get_distributed_state()
    record = build_training_record(model, settings, precision) | {"data": pairs.digest}

    def train_model(checkpoint_directory: Path, log_directory: Path) -> TrainingResult:
        model.to(state.device).train()
        encoders = _build_encoders(model, pairs, settings.frozen)
        history = run_training_loop(
            model,
            _CleanPairLoss(model, pairs, settings.captions_per_image, *encoders),
            partial(iter_shuffled_batches, len(pairs), settings),
            Schedule(settings.compute_step_count(len(pairs), state.num_processes)),
            settings,
            f"Training {model.name}",
            precision,
            checkpoint_directory,
            log_directory,
        )
        return model, {"losses": history, "trained_on": hash_images(pairs)}

    return train_and_export(model, output_directory, record, train_model, hash_inputs(model, pairs.captions))
