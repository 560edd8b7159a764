"""A fusion model's scores for shortlisted pairs, in memory that does not grow with the number of images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.base import Encoded, FusionModel
from ..models.batching import encode_caption_batches, infer_text_batch_size
from ..models.embeddings import check_finite, encode_image_batches
from ..runtime.devices import set_fp32_precision
from ..runtime.distributed import map_across_ranks
from ..runtime.progress import track_progress


class _PackedCaptions:
    """Encoded captions on the CPU, with their tokens concatenated without padding."""

    def __init__(self, model: FusionModel, captions: Sequence[str]) -> None:
        self._index_by_caption, batches = encode_caption_batches(model, captions)
        self._batch_size = infer_text_batch_size(model)
        embeddings, tokens, lengths = [], [], []
        for text in (batch.to("cpu") for batch in batches):
            assert text.tokens is not None
            mask = torch.ones(text.tokens.shape[:2], dtype=torch.bool) if text.mask is None else text.mask
            embeddings.append(text.embedding)
            tokens.append(text.tokens[mask])
            lengths.append(mask.sum(1))
        self._embeddings, self._tokens, self._lengths = map(torch.cat, (embeddings, tokens, lengths))
        self._offsets = self._lengths.cumsum(0) - self._lengths

    def iter_batches(self, captions: Sequence[str]) -> Iterator[tuple[Tensor, Encoded]]:
        """Yield indices into `captions` with the corresponding encodings, in batches of similar length."""
        packed_indices = torch.tensor([self._index_by_caption[caption] for caption in captions])
        for batch_indices in self._lengths[packed_indices].argsort(stable=True).split(self._batch_size):
            indices = packed_indices[batch_indices]
            positions = torch.arange(int(self._lengths[indices].max()))
            mask = positions < self._lengths[indices, None]
            tokens = self._tokens[self._offsets[indices, None] + positions * mask]
            yield batch_indices, Encoded(self._embeddings[indices], tokens, mask)


@dataclass(frozen=True)
class FusionReranker:
    """A `Reranker` that scores pairs of `load_image(index)` and `captions` with the fusion encoder of `model`.

    Images are re-encoded and not stored, which costs little compared to fusing each with hundreds of captions.
    """

    model: FusionModel
    load_image: Callable[[int], Tensor]
    captions: Sequence[str]
    depth: int

    @torch.no_grad()
    def __call__(self, image_indices: Tensor, caption_indices: Tensor) -> Tensor:
        """Return the (n,) scores of the pairs (`image_indices[i]`, `caption_indices[i]`), which are sorted by image.

        All processes must call this. Raises VlarmorError if a score is not finite.
        """
        unique_image_indices, pair_counts = image_indices.unique_consecutive(return_counts=True)
        shortlists = [
            [self.captions[index] for index in map(int, indices.tolist())]
            for indices in caption_indices.split(pair_counts.tolist())
        ]

        def score_shortlists(local_indices: range) -> Iterator[Tensor]:
            if not local_indices:
                return
            packed = _PackedCaptions(self.model, [caption for index in local_indices for caption in shortlists[index]])
            local_image_indices = unique_image_indices[local_indices.start : local_indices.stop].tolist()
            batches = encode_image_batches(self.model, self.load_image, local_image_indices)
            images = (batch[index : index + 1] for batch in batches for index in range(len(batch)))
            with track_progress("Re-ranking", len(local_indices)) as advance:
                for index, image in zip(local_indices, images, strict=True):
                    yield self._score_captions(image, packed, shortlists[index])
                    advance(1)

        with set_fp32_precision("fp32"):
            return check_finite(self.model, torch.cat(map_across_ranks(len(shortlists), score_shortlists)))

    def _score_captions(self, image: Encoded, packed: _PackedCaptions, captions: list[str]) -> Tensor:
        scores, device = torch.empty(len(captions)), self.model.device
        for indices, text in packed.iter_batches(captions):
            caption_to_image = torch.zeros(len(text), dtype=torch.long, device=device)
            scores[indices] = self.model.compute_rerank_scores(image, text.to(device), caption_to_image).cpu()
        return scores
