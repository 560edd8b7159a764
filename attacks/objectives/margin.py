"""Ranking objectives: the score margin between negatives and true matches, in a gallery that the attacker knows."""

from functools import cache

import torch
from torch import Tensor

from ...models.base import Encoded
from ...models.batching import infer_text_batch_size
from ...runtime.errors import VlarmorError
from ..image.pgd import PixelObjective
from ..negatives.pool import load_image_tensor
from ..state import AttackState
from ..text.search import TextObjective, chunk_objective

_INVERSE_TEMPERATURE = 4
"""The scale of the smooth maximum, for scores in standard deviations."""
_FUSED_NEGATIVE_COUNT = 5
MASKED_SCORE = -1e4
"""Finite, so that a query that matches the entire gallery has a finite gradient."""


def compute_smooth_max(scores: Tensor, mask: Tensor) -> Tensor:
    """Return a smooth maximum of each row of `scores`, over the entries in `mask`."""
    return (_INVERSE_TEMPERATURE * scores).masked_fill(~mask, MASKED_SCORE).logsumexp(1) / _INVERSE_TEMPERATURE


class _GalleryNegatives:
    """The pool's images and captions that do not match a state's. `scale` gives cosines unit standard deviation."""

    def __init__(self, state: AttackState) -> None:
        assert state.resources.pool is not None
        self.state, self.pool, self.model, device = state, state.resources.pool, state.model, state.model.device
        self.images, self.texts = self.pool.images.to(device), self.pool.texts.to(device)
        self.scale = self.pool.score_scale
        pairs, gallery = state.pairs, self.pool.pairs
        is_negative_text = torch.ones(len(pairs), len(self.texts), dtype=torch.bool)
        is_negative_image = torch.ones(len(pairs.captions), len(self.images), dtype=torch.bool)
        self.shared_caption_indices: list[int] = []
        """The state's captions that another pool image also has. That duplicate is not edited, and still matches."""
        for image_index, digest in enumerate(pairs.image_digests):
            duplicates = self.pool.find_identical_images(digest)
            captions = [
                *pairs.get_captions(image_index),
                *(caption for duplicate in duplicates for caption in gallery.get_captions(duplicate)),
            ]
            is_negative_text[image_index, self.pool.find_equal_captions(captions)] = False
            for caption_index in pairs.get_caption_range(image_index):
                equal_captions = self.pool.find_equal_captions([pairs.captions[caption_index]])
                matching_images = {gallery.caption_to_image[index] for index in equal_captions}
                is_negative_image[caption_index, [*duplicates, *matching_images]] = False
                if len(matching_images) > 1:
                    self.shared_caption_indices.append(caption_index)
        if not (is_negative_image.any() or is_negative_text.any()):
            raise VlarmorError(f"{gallery.source}: a ranking needs two images at least, with different captions")
        self.is_negative_text, self.is_negative_image = is_negative_text.to(device), is_negative_image.to(device)
        """Masks of the negatives: (state images, pool captions) and (state captions, pool images)."""
        self._encode_pool_image = cache(
            lambda index: self.model.encode_images(load_image_tensor(self.model, self.pool.pairs, index)[None])
        )

    def score_hardest_captions(self, image: Encoded) -> Tensor:
        """Return, for each of the state's images as encoded in `image`, the smooth maximum of its negatives' scores."""
        scores, is_negative = self.scale * image.embedding @ self.texts.T, self.is_negative_text
        if self.model.fusion_encoder is None:
            return compute_smooth_max(scores, is_negative)
        count = min(_FUSED_NEGATIVE_COUNT, is_negative.shape[1])
        nearest = scores.masked_fill(~is_negative, -torch.inf).topk(count).indices
        caption_indices: list[int] = nearest.flatten().tolist()
        text = self.state.encode_texts([self.pool.pairs.captions[index] for index in caption_indices])
        caption_to_image = torch.arange(len(image), device=nearest.device).repeat_interleave(count)
        pair_scores = self.model.compute_pair_scores(image, text, caption_to_image, self.scale)
        return compute_smooth_max(pair_scores.view_as(nearest), is_negative.gather(1, nearest))

    def score_hardest_images(self, text: Encoded, caption_indices: list[int] | slice) -> Tensor:
        """Return, for the state's captions `caption_indices` as encoded in `text`, the nearest negative's score."""
        scores = self.scale * text.embedding @ self.images.T
        nearest = scores.masked_fill(~self.is_negative_image[caption_indices], MASKED_SCORE).max(1)
        if self.model.fusion_encoder is None:
            return nearest.values
        image_indices, caption_to_image = nearest.indices.unique(return_inverse=True)
        image = Encoded.cat(list(map(self._encode_pool_image, image_indices.tolist())))
        return self.model.compute_pair_scores(image, text, caption_to_image, self.scale)


def build_i2t_image_margin(state: AttackState) -> PixelObjective:
    """Return the image-to-text objective of pixels: the top negative caption's score minus the top true caption's."""
    negatives = _GalleryNegatives(state)
    shared_indices = negatives.shared_caption_indices
    text = state.encode_texts([*state.captions, *(state.pairs.captions[index] for index in shared_indices)])
    caption_to_image = torch.cat([state.caption_to_image, state.caption_to_image[shared_indices]])
    is_match = caption_to_image == torch.arange(len(state.pairs), device=caption_to_image.device)[:, None]

    def objective(pixels: Tensor) -> Tensor:
        image = state.model.encode_images(pixels)
        true_scores = state.model.compute_pair_scores(image, text, caption_to_image, negatives.scale)
        return negatives.score_hardest_captions(image) - compute_smooth_max(true_scores.expand_as(is_match), is_match)

    return objective


def build_t2i_image_margin(state: AttackState) -> PixelObjective:
    """Return the text-to-image objective of pixels: a smooth count of the captions that rank a negative first."""
    negatives, text = _GalleryNegatives(state), state.encode_texts(state.captions)
    negative_scores = negatives.score_hardest_images(text, slice(None))

    def objective(pixels: Tensor) -> Tensor:
        image = state.model.encode_images(pixels)
        true_scores = state.model.compute_pair_scores(image, text, state.caption_to_image, negatives.scale)
        # Unlike a sigmoid, atan has a usable gradient far from the decision boundary.
        return state.average_per_image((negative_scores - true_scores).atan())

    return objective


def _build_text_margin(state: AttackState, include_negatives: bool) -> TextObjective:
    negatives, image = _GalleryNegatives(state), state.current.encode()

    def objective(texts: list[str], caption_indices: list[int]) -> Tensor:
        text, caption_to_image = state.encode_texts(texts), state.caption_to_image[caption_indices]
        true_scores = state.model.compute_pair_scores(image, text, caption_to_image, negatives.scale)
        if include_negatives:
            return negatives.score_hardest_images(text, caption_indices) - true_scores
        return -true_scores

    return chunk_objective(objective, infer_text_batch_size(state.model))


def build_i2t_text_margin(state: AttackState) -> TextObjective:
    """Return the image-to-text objective of captions: minus the caption's score with its current image."""
    return _build_text_margin(state, include_negatives=False)


def build_t2i_text_margin(state: AttackState) -> TextObjective:
    """Return the text-to-image objective of captions: the nearest negative image's score minus the true image's."""
    return _build_text_margin(state, include_negatives=True)
