"""The exact rank and the differentiable margin of single queries in a gallery that is otherwise clean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ...attacks.negatives.pool import compute_score_scale
from ...attacks.objectives.margin import MASKED_SCORE, compute_smooth_max
from ...models.base import Encoded, RetrievalModel
from ...models.batching import CachedTextEncoder, infer_image_batch_size, infer_text_batch_size
from ...models.embeddings import check_finite, encode_image_batches
from ..metrics import RECALL_KS
from ..ranking import compute_ranks, find_copies, mask_copies
from ..results import Direction
from ..retrieval_set import RetrievalSet

TOP_COUNT = 5
_QUERIES_PER_BATCH = 256
_MAX_CACHED_TOKEN_BYTES = 2 << 30
_EXTRA_FUSED_NEGATIVES = 3
"""The negatives past the cutoff whose re-ranking scores have gradients."""


@dataclass(frozen=True)
class Query:
    """A search by the image or by the caption `index`. Its attacker may change `image_index` and `caption_indices`."""

    direction: Direction
    index: int
    image_index: int
    caption_indices: tuple[int, ...]


@dataclass(frozen=True)
class Attempt:
    """A `query` with `captions` in place of its own, and with the image at `slot` of a batch in place of its own."""

    query: Query
    captions: tuple[str, ...]
    slot: int
    cutoff: int = 1
    """The k for which the objective tries to move every true match out of the top k."""
    target: int | None = None
    """The gallery index of the only negative in the objective. If None, it has all negatives from `cutoff` on."""


@dataclass(frozen=True)
class Outcome:
    """The result of one attempt."""

    rank: int
    margins: list[float]
    """For each k of `RECALL_KS`, the score of the k-th negative minus that of the best true match."""
    top: list[int]
    """The gallery indices of the first results."""
    negatives: list[int]
    """The gallery indices of the best negatives."""


def _compute_margins(scores: Tensor, is_match: Tensor) -> Tensor:
    """Return the (queries, len(RECALL_KS)) margins of `scores`. One without a k-th negative is about `MASKED_SCORE`."""
    negatives = scores.masked_fill(is_match, MASKED_SCORE)
    negatives = torch.nn.functional.pad(negatives, (0, RECALL_KS[-1]), value=MASKED_SCORE).topk(RECALL_KS[-1]).values
    return negatives[:, [k - 1 for k in RECALL_KS]] - scores.masked_fill(~is_match, MASKED_SCORE).amax(1, keepdim=True)


def _compute_objective(scores: Tensor, is_match: Tensor, attempts: Sequence[Attempt]) -> Tensor:
    """Return the smooth margin of each of `attempts`: from its `cutoff`-th negative on, or from its `target`."""
    cutoffs, targets = torch.tensor(
        [(attempt.cutoff, -1 if attempt.target is None else attempt.target) for attempt in attempts],
        device=scores.device,
    ).T[:, :, None]
    negatives = scores.masked_fill(is_match, MASKED_SCORE).topk(min(2 * RECALL_KS[-1], scores.shape[1])).values
    positions = torch.arange(1, negatives.shape[1] + 1, device=scores.device)
    untargeted = compute_smooth_max(negatives, positions >= cutoffs)
    negative_scores = untargeted.where(targets[:, 0] < 0, scores.gather(1, targets.clamp(min=0))[:, 0])
    return negative_scores - compute_smooth_max(scores, is_match)


class Gallery:
    """The set `clean` with its unit embeddings `images` and `texts` by `model`. It ranks like `rank_queries`."""

    def __init__(self, model: RetrievalModel, clean: RetrievalSet, images: Tensor, texts: Tensor) -> None:
        self.model, self.clean, device = model, clean, model.device
        self._items = {"tr": texts.to(device), "ir": images.to(device)}
        self._scale, self._rerank_depth = compute_score_scale(images, texts), model.get_rerank_depth(len(images))
        image_ids, caption_ids = np.array(clean.image_ids), np.array(clean.caption_ids)
        self._item_ids = {"tr": caption_ids, "ir": image_ids}
        relevance = csr_array((np.ones(len(caption_ids), bool), (image_ids[clean.caption_to_image], caption_ids)))
        self._relevance = {"tr": relevance, "ir": relevance.T.tocsr()}
        self._copies = {key: find_copies(torch.tensor(ids, device=device)) for key, ids in self._item_ids.items()}
        self._encoded_images: dict[int, Encoded] = {}
        self.clear_caption_caches()

    def clear_caption_caches(self) -> None:
        """Forget the encoded captions, and their re-ranking scores with clean images."""
        self.encode_texts = CachedTextEncoder(self.model)
        self._clean_rerank_scores: dict[tuple[int, str], float] = {}

    def list_queries(self, image_indices: range) -> list[Query]:
        """Return the query of each image of `image_indices`, followed by the queries of its captions."""
        queries = []
        starts = np.searchsorted(self.clean.caption_to_image, [*image_indices, image_indices.stop]).tolist()
        for image_index, start, stop in zip(image_indices, starts, starts[1:], strict=False):
            queries.append(Query("tr", image_index, image_index, tuple(range(start, stop))))
            queries += (Query("ir", index, image_index, (index,)) for index in range(start, stop))
        return queries

    def encode_clean_images(self, indices: Sequence[int]) -> Encoded:
        """Return the encoding of the clean images at `indices`. A fusion model's tokens are cached up to a limit."""
        if self.model.fusion_encoder is None:
            return Encoded(self._items["ir"][list(indices)])
        missing = [index for index in dict.fromkeys(indices) if index not in self._encoded_images]
        batches = encode_image_batches(self.model, self.clean.load_image, missing)
        rows = (batch[row : row + 1] for batch in batches for row in range(len(batch)))
        encoded = dict(zip(missing, rows, strict=True))
        for index, image in encoded.items():
            if image.tokens is None or image.tokens.nbytes * len(self._encoded_images) < _MAX_CACHED_TOKEN_BYTES:
                self._encoded_images[index] = image
        return Encoded.cat([encoded.get(index) or self._encoded_images[index] for index in indices])

    def _rerank_pairs(self, get_images: Callable[[list[int]], Encoded], pairs: Sequence[tuple[int, str]]) -> Tensor:
        """Return the re-ranking score of each (argument of `get_images`, caption) of `pairs`, in batches."""
        model, scores = self.model.fusion_encoder, []
        assert model is not None
        self.encode_texts.add([caption for _, caption in pairs])
        for start in range(0, len(pairs), batch_size := infer_text_batch_size(model)):
            image_keys, captions = zip(*pairs[start : start + batch_size], strict=True)
            unique_keys, inverse = torch.tensor(image_keys).unique(return_inverse=True)
            text = self.encode_texts(captions).trim_padding()
            scores.append(model.compute_rerank_scores(get_images(unique_keys.tolist()), text, inverse.to(model.device)))
        return torch.cat(scores) if scores else torch.empty(0, device=model.device)

    @torch.no_grad()
    def _rerank_clean_images(self, pairs: Sequence[tuple[int, str]]) -> Tensor:
        """Return the memoized re-ranking score of each (gallery image index, caption) of `pairs`."""
        memo = self._clean_rerank_scores
        missing = sorted({pair for pair in pairs if pair not in memo})
        memo.update(zip(missing, self._rerank_pairs(self.encode_clean_images, missing).tolist(), strict=True))
        return torch.tensor([memo[pair] for pair in pairs], device=self.model.device)

    def _rerank(
        self, image: Encoded, attempts: Sequence[Attempt], shortlists: Tensor, is_match: Tensor, is_edited: Tensor
    ) -> Tensor:
        """Return (attempts, items) re-ranking scores for the entries of `shortlists` and `is_edited`."""
        is_image_query = attempts[0].query.direction == "tr"
        own_captions = [dict(zip(a.query.caption_indices, a.captions, strict=True)) for a in attempts]

        def score_attacked_images(mask: Tensor) -> Tensor:
            pairs = [
                (attempts[row].slot, own_captions[row].get(column) or self.clean.captions[column])
                if is_image_query
                else (attempts[row].slot, attempts[row].captions[0])
                for row, column in mask.nonzero().tolist()
            ]
            return self._rerank_pairs(image.__getitem__, pairs)

        scores = torch.full(is_match.shape, MASKED_SCORE, device=is_match.device)
        is_other = torch.zeros_like(is_match).scatter(1, shortlists, True) & ~is_edited
        if not is_image_query:
            pairs = [(column, attempts[row].captions[0]) for row, column in is_other.nonzero().tolist()]
            scores[is_other] = self._rerank_clean_images(pairs)
            return scores.masked_scatter(is_edited, score_attacked_images(is_edited))
        with torch.no_grad():
            scores[is_other] = score_attacked_images(is_other)
        has_gradient = is_edited.clone()
        if image.embedding.requires_grad:
            count = min(max(attempt.cutoff for attempt in attempts) + _EXTRA_FUSED_NEGATIVES, scores.shape[1])
            best_negatives = scores.masked_fill(is_match, MASKED_SCORE).topk(count).indices
            has_gradient |= torch.zeros_like(is_match).scatter(1, best_negatives, True) & is_other
            for row, attempt in enumerate(attempts):
                if attempt.target is not None:
                    has_gradient[row, attempt.target] = True
        return scores.masked_scatter(has_gradient, score_attacked_images(has_gradient))

    def _find_matches(self, queries: Sequence[Query]) -> Tensor:
        """Return the boolean (queries, items) mask of the true matches of `queries`, which have one direction."""
        direction = queries[0].direction
        query_ids = self._item_ids["ir" if direction == "tr" else "tr"][[query.index for query in queries]]
        is_match = self._relevance[direction][query_ids].toarray()[:, self._item_ids[direction]]
        return torch.from_numpy(is_match).to(self.model.device)

    def _score_direction(
        self, image: Encoded, attempts: Sequence[Attempt], is_match: Tensor | None = None
    ) -> tuple[list[Outcome], Tensor]:
        direction, device = attempts[0].query.direction, self.model.device
        is_match = self._find_matches([attempt.query for attempt in attempts]) if is_match is None else is_match
        rows, columns = torch.tensor(
            [
                (row, column)
                for row, attempt in enumerate(attempts)
                for column in (attempt.query.caption_indices if direction == "tr" else [attempt.query.image_index])
            ],
            device=device,
        ).T
        images = image.embedding[[attempt.slot for attempt in attempts]]
        texts = self.encode_texts([caption for attempt in attempts for caption in attempt.captions]).embedding
        cosines = (images if direction == "tr" else texts) @ self._items[direction].T
        cosines = check_finite(self.model, cosines.index_put((rows, columns), (images[rows] * texts).sum(-1)))
        distinct_cosines = mask_copies(cosines.detach().clone(), *self._copies[direction])
        is_copy, ranks = distinct_cosines.isinf(), compute_ranks(distinct_cosines, is_match)
        scores = (self._scale * cosines).masked_fill(is_copy, MASKED_SCORE)
        objective, margins = _compute_objective(scores, is_match, attempts), _compute_margins(scores.detach(), is_match)
        if self.model.fusion_encoder is not None:
            depth = min(self._rerank_depth, int((~is_copy[0]).sum()))
            shortlists = distinct_cosines.topk(depth).indices
            is_edited = torch.zeros_like(is_match).index_put((rows, columns), torch.tensor(True, device=device))
            reranked = self._rerank(image, attempts, shortlists, is_match, is_edited)
            objective = objective + _compute_objective(reranked.masked_fill(is_copy, MASKED_SCORE), is_match, attempts)
            shortlist_scores, shortlist_is_match = (
                reranked.detach().gather(1, shortlists),
                is_match.gather(1, shortlists),
            )
            rerank_margins = _compute_margins(shortlist_scores, shortlist_is_match)
            margins = rerank_margins.where((ranks < depth)[:, None] & (rerank_margins > MASKED_SCORE / 2), margins)
            ranks = compute_ranks(shortlist_scores, shortlist_is_match).where(ranks < depth, ranks)
            # Re-ranked items precede all others.
            scores = scores.detach().scatter(1, shortlists, shortlist_scores - MASKED_SCORE / 10)
        count = min(TOP_COUNT, scores.shape[1])
        top = scores.topk(count).indices.tolist()
        best_negatives = scores.masked_fill(is_match | is_copy, -torch.inf).topk(count)
        negatives = [
            [index for index, score in zip(indices, values, strict=True) if score > -np.inf]
            for indices, values in zip(best_negatives.indices.tolist(), best_negatives.values.tolist(), strict=True)
        ]
        return list(map(Outcome, ranks.tolist(), margins.tolist(), top, negatives)), objective

    def score(self, image: Encoded, attempts: Sequence[Attempt]) -> tuple[list[Outcome], Tensor]:
        """Return the outcome of each of `attempts` on the batch `image`, and the (attempts,) values to maximize."""
        outcomes, objective = {}, image.embedding.new_zeros(len(attempts))
        for direction in self._items:
            if indices := [index for index, attempt in enumerate(attempts) if attempt.query.direction == direction]:
                direction_outcomes, values = self._score_direction(image, [attempts[index] for index in indices])
                outcomes.update(zip(indices, direction_outcomes, strict=True))
                objective = objective.index_put((torch.tensor(indices, device=values.device),), values)
        return [outcomes[index] for index in range(len(attempts))], objective

    @torch.no_grad()
    def score_edits(self, image: Encoded, attempts: Sequence[Attempt]) -> list[float]:
        """Return how much the one caption of each of `attempts` harms its query, without re-ranking any negative."""
        self.encode_texts.add([attempt.captions[0] for attempt in attempts])
        harms = []
        for start in range(0, len(attempts), batch_size := 16 * infer_text_batch_size(self.model)):
            batch = attempts[start : start + batch_size]
            texts = self.encode_texts([attempt.captions[0] for attempt in batch]).embedding
            harm = -self._scale * (image.embedding[[attempt.slot for attempt in batch]] * texts).sum(-1)
            if rows := [row for row, attempt in enumerate(batch) if attempt.query.direction == "ir"]:
                is_match = self._find_matches([batch[row].query for row in rows])
                margins = _compute_margins(
                    (self._scale * texts[rows] @ self._items["ir"].T).where(~is_match, 0), is_match
                )
                harm[rows] += margins[range(len(rows)), [RECALL_KS.index(batch[row].cutoff) for row in rows]]
            if self.model.fusion_encoder is not None:
                harm -= self._rerank_pairs(
                    image.__getitem__, [(attempt.slot, attempt.captions[0]) for attempt in batch]
                )
            harms += harm.tolist()
        return harms

    @torch.no_grad()
    def rank_uploads(
        self, load_image: Callable[[int], Tensor], image_indices: Sequence[int], queries: Sequence[Sequence[str]]
    ) -> list[int]:
        """Return the rank of `load_image(i)`, in place of the image `image_indices[i]`, for each of `queries[i]`."""
        ranks, image_ids = [], torch.tensor(self._item_ids["ir"], device=self.model.device)
        batch_size, encode = infer_image_batch_size(self.model), partial(encode_image_batches, self.model, load_image)
        for start, image in zip(range(0, len(queries), batch_size), encode(range(len(queries))), strict=True):
            attempts = [
                Attempt(Query("ir", -1, image_indices[start + slot], (-1,)), (text,), slot)
                for slot in range(len(image))
                for text in queries[start + slot]
            ]
            is_match = image_ids[[attempt.query.image_index for attempt in attempts], None] == image_ids
            ranks += (outcome.rank for outcome in self._score_direction(image, attempts, is_match)[0])
        return ranks


@torch.no_grad()
def score_in_batches(gallery: Gallery, inputs: Sequence[tuple[Query, tuple[str, ...], Encoded]]) -> list[Outcome]:
    """Return the outcome in `gallery` of each (query, captions, encoded image) of `inputs`."""
    outcomes = []
    for start in range(0, len(inputs), _QUERIES_PER_BATCH):
        batch = inputs[start : start + _QUERIES_PER_BATCH]
        attempts = [Attempt(query, captions, slot) for slot, (query, captions, _) in enumerate(batch)]
        outcomes += gallery.score(Encoded.cat([image for _, _, image in batch]), attempts)[0]
    return outcomes
