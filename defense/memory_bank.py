"""Embeddings of the reference model: many negatives for every batch, at no encoding cost per step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from ..data.shards.sample import Sample
from ..models.base import Encoded, RetrievalModel
from ..models.batching import encode_captions
from ..models.embeddings import Embedder
from ..runtime.files import hash_json
from ..training.losses import PairLabels, hash_captions, multi_positive_cross_entropy


@dataclass(frozen=True)
class CandidateCaptions:
    """The captions among which each image of a batch must retrieve its positives."""

    embeddings: Tensor
    """Shape (captions, dim)."""
    positive_mask: Tensor
    """Shape (images, captions)."""
    excluded_mask: Tensor
    """Shape (images, captions): the captions outside the bank that only other images of the batch contributed."""
    caption_to_index: dict[str, int]

    def compute_loss(self, image: Tensor, indices: slice, logit_scale: float) -> Tensor:
        """Return the cross-entropy per image, for the embeddings `image` of the batch's images at `indices`."""
        logits = (logit_scale * image @ self.embeddings.T).masked_fill(self.excluded_mask[indices], -1e4)
        return multi_positive_cross_entropy(logits, self.positive_mask[indices])

    def get_embeddings(self, captions: Sequence[str]) -> Tensor:
        """Return the embeddings (captions, dim) of `captions`, which must be candidates."""
        return self.embeddings[[self.caption_to_index[caption] for caption in captions]]


class CaptionMemoryBank:
    """The first `size` captions of `samples`, deduplicated and embedded by `model`. `model_sha256` keys the cache."""

    def __init__(self, model: RetrievalModel, model_sha256: str, samples: Iterable[Sample], size: int) -> None:
        captions = list(dict.fromkeys(islice((caption for sample in samples for caption in sample.captions), size)))
        self._model = model
        self._caption_to_index = {caption: index for index, caption in enumerate(captions)}
        self._embeddings = [Embedder(model, model_sha256).embed_texts(captions).to(model.device)] if captions else []
        self._caption_ids = hash_captions(captions, model.device)

    def build_candidates(self, labels: PairLabels, per_image_captions: Sequence[Sequence[str]]) -> CandidateCaptions:
        """Return the bank plus, for image i of `labels`, `per_image_captions[i]`: its positives and hard negatives."""
        device, bank_size = self._model.device, len(self._caption_to_index)
        batch_captions = dict.fromkeys(caption for captions in per_image_captions for caption in captions)
        new_captions = [caption for caption in batch_captions if caption not in self._caption_to_index]
        embeddings = list(self._embeddings)
        if new_captions:
            embeddings.append(
                encode_captions(self._model, new_captions, lambda text: Encoded(text.embedding)).embedding
            )
        excluded_mask = torch.zeros(len(per_image_captions), bank_size + len(new_captions), dtype=torch.bool)
        excluded_mask[:, bank_size:] = torch.tensor(
            [[caption not in captions for caption in new_captions] for captions in per_image_captions]
        )
        excluded_mask = excluded_mask.to(device)
        caption_ids = torch.cat([self._caption_ids, hash_captions(new_captions, device)])
        positive_mask = PairLabels(labels.image_ids, caption_ids, labels.positive_pair_ids).compute_positive_mask()
        new_indices = {caption: index for index, caption in enumerate(new_captions, bank_size)}
        return CandidateCaptions(
            torch.cat(embeddings), positive_mask & ~excluded_mask, excluded_mask, self._caption_to_index | new_indices
        )


class ImageMemoryBank:
    """The clean images of the first `size` of `samples`, encoded by `model`. `input_digest` identifies `samples`."""

    def __init__(
        self, model: RetrievalModel, model_sha256: str, samples: Iterable[Sample], size: int, input_digest: str
    ) -> None:
        self._key_to_index: dict[str, int] = {}
        images, captions = [], []
        for sample in islice(samples, size):
            if sample.clean is not None and sample.key not in self._key_to_index:
                self._key_to_index[sample.key] = len(images)
                images.append(sample.clean)
                captions.append(sample.captions)
        self._embeddings = self._labels = None
        if images:

            def load_image(index: int) -> Tensor:
                return model.preprocess.fit_to_canvas(images[index][None] / 255)[0]

            digest = hash_json(input_digest, list(self._key_to_index))
            embeddings = Embedder(model, model_sha256).embed_images(load_image, len(images), digest)
            self._embeddings = embeddings.to(model.device)
            self._labels = PairLabels.from_captions(list(self._key_to_index), captions, [], model.device)

    def get_embeddings(self, keys: Sequence[str]) -> Tensor | None:
        """Return the embeddings (images, dim) of the samples with `keys`, or None unless the bank has all of them."""
        if self._embeddings is None or any(key not in self._key_to_index for key in keys):
            return None
        return self._embeddings[[self._key_to_index[key] for key in keys]]

    def compute_loss(self, text: Tensor, image: Tensor, labels: PairLabels, logit_scale: float) -> Tensor:
        """Return the cross-entropy of each caption in `text` for its row of `image`, among the bank's other images.

        `labels.caption_ids` identify the captions. A bank image that has the same caption is not a negative.
        """
        logits = (text * image).sum(1, keepdim=True)
        if self._embeddings is not None and self._labels is not None:
            is_match = replace(self._labels, caption_ids=labels.caption_ids).compute_positive_mask().T
            logits = torch.cat([logits, (text @ self._embeddings.T).masked_fill(is_match, -1e4)], 1)
        return -(logit_scale * logits.float()).log_softmax(1)[:, 0]
