"""Measurement of retention outside the training data, and of an existing index under the hardened model."""

from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

import torch
from torch import Tensor

from ..attacks.negatives.pool import load_image_tensor
from ..data.pairs import Pairs
from ..evaluation.metrics import get_hits_at_k
from ..evaluation.ranking import EmbeddingSet, rank_queries
from ..evaluation.retrieval_set import RetrievalSet
from ..evaluation.scoring import RetrievalEvaluator
from ..models.base import RetrievalModel
from ..models.deployment import IndexCheck, RetentionCheck
from ..models.embeddings import Embedder


def build_retrieval_set(model: RetrievalModel, pairs: Pairs) -> RetrievalSet:
    """Return `pairs` on the canvas of `model`."""
    return RetrievalSet.from_pairs(pairs, partial(load_image_tensor, model, pairs))


@dataclass(frozen=True)
class RetentionSet:
    """Images outside the training data. Those at even indices select the checkpoint, and the others are reported."""

    pairs: Pairs

    def compute_accuracies(self, model: RetrievalModel) -> dict[str, float]:
        """Return image-to-text R@1 in percent for each half, among all captions. All ranks must call this."""
        ranks = RetrievalEvaluator(model, cached=False).rank_set(build_retrieval_set(model, self.pairs))
        hits = get_hits_at_k(ranks, "tr", 1)
        return {"retention": 100 * float(hits[::2].mean()), "reported_retention": 100 * float(hits[1::2].mean())}

    def build_check(self, before: dict[str, float], after: dict[str, float]) -> RetentionCheck:
        """Return the reported half of two results of `compute_accuracies`."""
        return RetentionCheck(
            data=PurePath(self.pairs.source).name,
            images=len(self.pairs) // 2,
            before=before["reported_retention"],
            after=after["reported_retention"],
        )


def check_index(original: RetrievalModel, hardened: RetrievalModel, pairs: Pairs, is_held_out: bool) -> IndexCheck:
    """Compare the embeddings of `pairs` by `original` and by `hardened`. All ranks must call this."""
    gallery = build_retrieval_set(original, pairs)

    def embed_gallery(model: RetrievalModel) -> tuple[Tensor, Tensor]:
        embedder = Embedder(model.to_frozen(torch.float32), sha256="", cached=False)
        return embedder.embed_images(gallery.load_image, len(pairs), gallery.digest), embedder.embed_texts(
            gallery.captions
        )

    (old_images, old_texts), (new_images, new_texts) = embed_gallery(original), embed_gallery(hardened)

    def compute_recall(images: Tensor, texts: Tensor) -> float:
        (ranks,) = rank_queries(
            EmbeddingSet(images, torch.arange(len(images)), torch.tensor(gallery.image_ids)),
            EmbeddingSet(texts, torch.tensor(gallery.caption_to_image), torch.tensor(gallery.caption_ids)),
        )
        return 100 * float(get_hits_at_k(ranks, "ir", 1).mean())

    return IndexCheck(
        images=len(pairs),
        is_held_out=is_held_out,
        image_cosine=float((old_images * new_images).sum(-1).mean()),
        text_cosine=float((old_texts * new_texts).sum(-1).mean()),
        recall_before=compute_recall(old_images, old_texts),
        recall_with_old_index=compute_recall(old_images, new_texts),
        recall_after=compute_recall(new_images, new_texts),
    )
