"""Negative captions and images, mined from the pool."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.pairs import Pairs
from ...runtime.errors import VlarmorError
from ...runtime.redaction import redact_path
from ...runtime.seeds import derive_seed
from ..settings import NegativeSettings
from .faiss_index import NearestNeighborIndex
from .pool import EmbeddedPool

_NEAR_DUPLICATE_COSINE = 0.95


@dataclass(frozen=True)
class Negatives:
    """The negatives of one batch."""

    texts: Tensor
    """(images, dim): the mean embedding of each image's negative captions."""
    images: Tensor
    """(captions, dim): the embedding of each caption's negative image."""
    metadata: list[dict[str, list[str]]]
    """Per image: the sampled `captions`, the `hardest_captions`, and the names of the sampled `images`."""


class NegativeMiner:
    """Samples negative captions for images and negative images for captions from `pool`, excluding true matches."""

    def __init__(self, pool: EmbeddedPool, settings: NegativeSettings, seed: int, device: torch.device) -> None:
        self.pool, self.settings, self.seed = pool, settings, seed
        self._text_index = NearestNeighborIndex(pool.texts, device)
        # Random sampling needs no image index.
        self._image_index = NearestNeighborIndex(pool.images, device) if settings.mode == "band" else None
        # Some models embed all images in a narrow cone, where every cosine is high. Subtracting almost the entire
        # mean spreads the embeddings, and duplicates still coincide.
        self._center = 0.99 * pool.images.mean(0)
        self._centered_images = F.normalize(pool.images - self._center, dim=-1)

    def _find_matching_images(self, pairs: Pairs, images: Tensor) -> list[np.ndarray]:
        """Return, per image, the ids of pool images that are near duplicates, or share its name or a caption."""
        is_duplicate = F.normalize(images - self._center, dim=-1) @ self._centered_images.T >= _NEAR_DUPLICATE_COSINE
        matches = [set(mask.nonzero()[:, 0].tolist()) for mask in is_duplicate]
        for image_index, name in enumerate(pairs.names):
            if name in self.pool.name_to_index:
                matches[image_index].add(self.pool.name_to_index[name])
        for caption, image_index in zip(pairs.captions, pairs.caption_to_image, strict=True):
            matches[image_index].update(
                self.pool.pairs.caption_to_image[index] for index in self.pool.find_equal_captions([caption])
            )
        return [np.fromiter(image_ids, int) for image_ids in matches]

    def _find_matching_texts(self, image_ids: np.ndarray) -> np.ndarray:
        """Return the ids of pool captions that equal a caption of the pool images `image_ids`."""
        captions = (caption for image_id in image_ids for caption in self.pool.pairs.get_captions(image_id))
        return np.array(self.pool.find_equal_captions(captions), int)

    def _sample_ids(
        self, name: str, nearest: np.ndarray, excluded: np.ndarray, id_count: int, count: int, rng: random.Random
    ) -> list[int]:
        """Sample up to `count` ids: from range(`id_count`) minus `excluded`, or in mode `band` from `nearest`."""
        if self.settings.mode == "random":
            candidates = np.array(rng.sample(range(id_count), min(id_count, count + len(excluded))))
            sampled = candidates[~np.isin(candidates, excluded)][:count].tolist()
        else:
            low, high = self.settings.band
            band = nearest[low if len(nearest) == high else min(low, len(nearest) // 2) :]
            sampled = [int(band[index]) for index in rng.sample(range(len(band)), min(count, len(band)))]
        if not sampled:
            raise VlarmorError(
                f"{name}: the pool from {self.pool.pairs.source} has no negative for this image, because all "
                f"{len(self.pool.pairs)} pool images are duplicates of it or share a caption with it. "
                "Use a larger pool, or set attack.negatives.mode=none."
            )
        return sampled

    def __call__(self, pairs: Pairs, images: Tensor, texts: Tensor) -> Negatives:
        """Mine negatives for the batch `pairs`, whose clean embeddings are `images` and `texts`.

        Raises VlarmorError if the pool has no negative for an image.
        """
        device, images, texts, pool = images.device, images.cpu(), texts.cpu(), self.pool
        count = self.settings.count
        depth = self.settings.band[1] if self.settings.mode == "band" else count
        matching_images = self._find_matching_images(pairs, images)
        matching_texts = list(map(self._find_matching_texts, matching_images))
        nearest_texts = self._text_index.find_nearest(images, matching_texts, depth)
        nearest_images = [np.empty(0, int)] * len(texts)
        if self._image_index is not None:
            excluded_ids = [matching_images[index] for index in pairs.caption_to_image]
            nearest_images = self._image_index.find_nearest(texts, excluded_ids, depth)

        rngs = [random.Random(derive_seed(self.seed, key, "negatives")) for key in pairs.keys]
        caption_ids = [
            self._sample_ids(name, nearest_texts[index], matching_texts[index], len(pool.texts), count, rngs[index])
            for index, name in enumerate(pairs.names)
        ]
        image_ids = [
            self._sample_ids(pairs.names[index], nearest, matching_images[index], len(pool.images), 1, rngs[index])[0]
            for nearest, index in zip(nearest_images, pairs.caption_to_image, strict=True)
        ]
        metadata = [
            {
                "captions": [pool.pairs.captions[caption_id] for caption_id in sampled],
                "hardest_captions": [pool.pairs.captions[caption_id] for caption_id in nearest[:count]],
                "images": [],
            }
            for sampled, nearest in zip(caption_ids, nearest_texts, strict=True)
        ]
        for image_id, index in zip(image_ids, pairs.caption_to_image, strict=True):
            metadata[index]["images"].append(redact_path(pool.pairs.names[image_id]))
        mean_texts = torch.stack([pool.texts[sampled].mean(0) for sampled in caption_ids])
        return Negatives(mean_texts.to(device), pool.images[image_ids].to(device), metadata)
