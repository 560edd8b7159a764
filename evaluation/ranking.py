"""The rank of each query's true match: by cosine similarity, then by optional re-ranking."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from .results import Ranks

_TIE_TOLERANCE = 1e-6
"""Scores that differ by at most this rounding error are tied."""
_MAX_SCORES_PER_BLOCK = 1 << 24


@dataclass(frozen=True)
class EmbeddingSet:
    """The (n, d) `embedding` of images or captions. All are gallery items; those from `query_start` are queries too."""

    embedding: Tensor
    image_indices: Tensor
    """(n,): the index of each image, or of each caption's image."""
    content_ids: Tensor
    """(n,): equal for copies of one clean image or one clean caption. Copies count as one item in a ranking."""
    query_start: int = 0

    @property
    def is_query(self) -> Tensor:
        """A boolean (n,) mask of the queries."""
        return torch.arange(len(self.image_indices)) >= self.query_start


GalleryMask = Callable[[Tensor, EmbeddingSet], Tensor]
"""Maps the queries' image indices and a gallery to a boolean (queries, items) mask of the items to rank.

In such a gallery, the clean items precede `query_start` and the attacked items follow it.
"""


def mask_all_attacked(query_image_indices: Tensor, gallery: EmbeddingSet) -> Tensor:
    """Return the `GalleryMask` in which every attacked item of `gallery` replaces its clean version."""
    has_attacked_version = torch.isin(gallery.image_indices, gallery.image_indices[gallery.query_start :])
    return (gallery.is_query | ~has_attacked_version).expand(len(query_image_indices), -1)


def mask_query_attacked(query_image_indices: Tensor, gallery: EmbeddingSet) -> Tensor:
    """Return the `GalleryMask` in which only the items of the query's image are attacked in `gallery`."""
    return gallery.is_query == (query_image_indices[:, None] == gallery.image_indices)


class Reranker(Protocol):
    """A second-stage scorer for the candidates with the highest cosine similarity."""

    @property
    def depth(self) -> int:
        """The number of candidates to re-rank per query."""
        ...

    def __call__(self, image_indices: Tensor, caption_indices: Tensor) -> Tensor:
        """Return the (n,) scores of the pairs (`image_indices[i]`, `caption_indices[i]`), which are sorted by image."""
        ...


def compute_ranks(scores: Tensor, is_match: Tensor) -> Tensor:
    """Count, for each row of the (queries, items) `scores`, the negatives that score at least its best true match.

    `is_match` has the same shape. A tie counts against the model.
    """
    best_scores = scores.masked_fill(~is_match, -torch.inf).amax(1, keepdim=True)
    return ((scores >= best_scores - _TIE_TOLERANCE) & ~is_match).sum(1, dtype=torch.int32).long()


@dataclass(frozen=True)
class _CosineRanking:
    """The cosine ranks in one direction, and the shortlists to re-rank."""

    ranks: Tensor
    rerank_query_indices: Tensor
    """The queries whose shortlist contains a true match. Re-ranking cannot change the rank of any other."""
    shortlists: Tensor
    shortlist_is_match: Tensor
    """Both have shape (len(rerank_query_indices), depth)."""

    def apply_rerank_scores(self, scores: Tensor) -> list[int]:
        """Return the final ranks, given the `scores` of the flattened `shortlists`."""
        if not len(self.rerank_query_indices):
            return self.ranks.tolist()
        shortlist_ranks = compute_ranks(scores.view_as(self.shortlist_is_match), self.shortlist_is_match)
        return self.ranks.index_put((self.rerank_query_indices,), shortlist_ranks).tolist()


def find_copies(content_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the items whose entry of `content_ids` is repeated, and a group number for each."""
    columns = (content_ids.bincount()[content_ids] > 1).nonzero()[:, 0]
    return columns, content_ids[columns].unique(return_inverse=True)[1]


def mask_copies(scores: Tensor, columns: Tensor, groups: Tensor) -> Tensor:
    """In each row of `scores`, set all of `columns` but the best of each of `groups` to -inf. Return `scores`."""
    if not len(columns):
        return scores
    values, positions = scores[:, columns], torch.arange(len(columns), dtype=torch.int32, device=scores.device)
    groups = groups.expand_as(values)
    is_best = values == values.scatter_reduce(1, groups, values, "amax", include_self=False).gather(1, groups)
    candidates = positions.where(is_best, len(columns))
    first_best = candidates.scatter_reduce(1, groups, candidates, "amin", include_self=False).gather(1, groups)
    scores[:, columns] = values.masked_fill_(first_best != positions, -torch.inf)
    return scores


def _rank_by_cosine(
    queries: EmbeddingSet, gallery: EmbeddingSet, relevance: Any, gallery_mask: GalleryMask, depth: int
) -> _CosineRanking:
    """Rank `gallery` for blocks of `queries`, so that memory does not grow with the product of their sizes.

    `relevance` is a sparse boolean matrix, indexed by the content ids of the queries and of the gallery.
    """
    copies, query_count = find_copies(gallery.content_ids), len(queries.image_indices) - queries.query_start
    depth = min(depth, len(gallery.content_ids.unique()))
    block_size = max(1, _MAX_SCORES_PER_BLOCK // len(gallery.image_indices))
    # Preallocated: small results that are allocated between the blocks' large temporaries fragment the heap.
    ranks, shortlists = torch.empty(query_count, dtype=torch.long), torch.empty(query_count, depth, dtype=torch.long)
    shortlist_is_match = torch.empty(query_count, depth, dtype=torch.bool)
    for start in range(0, query_count, block_size):
        inputs = slice(queries.query_start + start, queries.query_start + start + block_size)
        outputs = slice(start, start + block_size)
        cosines = queries.embedding[inputs] @ gallery.embedding.T
        if gallery.query_start:
            cosines.masked_fill_(~gallery_mask(queries.image_indices[inputs], gallery), -torch.inf)
        mask_copies(cosines, *copies)
        block_relevance = relevance[queries.content_ids[inputs].numpy()][:, gallery.content_ids.numpy()]
        is_match = torch.from_numpy(block_relevance.toarray())
        ranks[outputs], shortlists[outputs] = compute_ranks(cosines, is_match), cosines.topk(depth).indices
        shortlist_is_match[outputs] = is_match.gather(1, shortlists[outputs])
    rerank_indices = (ranks < depth).nonzero()[:, 0]
    return _CosineRanking(ranks, rerank_indices, shortlists[rerank_indices], shortlist_is_match[rerank_indices])


def rank_queries(
    images: EmbeddingSet,
    texts: EmbeddingSet,
    reranker: Reranker | None = None,
    gallery_masks: Sequence[GalleryMask] = (mask_all_attacked,),
) -> list[Ranks]:
    """Rank `texts` for each image query and `images` for each text query, once for each of `gallery_masks`.

    A caption is a true match of every image that has an equal caption, and of those images' copies.
    """
    depth, caption_count = reranker.depth if reranker else 0, len(texts.image_indices)
    coordinates = images.content_ids[texts.image_indices].numpy(), texts.content_ids.numpy()
    relevance = csr_array((np.ones(caption_count, bool), coordinates))
    rankings, pair_ids = [], []
    for gallery_mask in gallery_masks:
        tr = _rank_by_cosine(images, texts, relevance, gallery_mask, depth)
        ir = _rank_by_cosine(texts, images, relevance.T.tocsr(), gallery_mask, depth)
        rankings += [tr, ir]
        # A pair's id is image_index * caption_count + caption_index. A pair in several shortlists is scored once.
        image_queries = tr.rerank_query_indices[:, None] + images.query_start
        text_queries = ir.rerank_query_indices[:, None] + texts.query_start
        pair_ids.append((image_queries * caption_count + tr.shortlists).flatten())
        pair_ids.append((ir.shortlists * caption_count + text_queries).flatten())
    unique_ids, inverse_indices = torch.cat(pair_ids).unique(return_inverse=True)
    scores = torch.empty(0)
    if reranker and len(unique_ids):
        scores = reranker(unique_ids // caption_count, unique_ids % caption_count)[inverse_indices]
    ranks = [
        ranking.apply_rerank_scores(shortlist_scores)
        for ranking, shortlist_scores in zip(rankings, scores.split(list(map(len, pair_ids))), strict=True)
    ]
    return [Ranks(tr=tr, ir=ir) for tr, ir in zip(ranks[::2], ranks[1::2], strict=True)]
