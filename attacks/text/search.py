"""The greedy search for one word substitution per caption, which every text attack uses."""

import random
from collections.abc import Callable, Sequence
from itertools import chain, compress, count

import torch
from torch import Tensor

from ...data.threat_model import is_within_word_budget
from ...data.word_spans import Span, find_word_spans
from ...models.base import Encoded
from .stop_words import STOP_WORDS

TextObjective = Callable[[list[str], list[int]], Tensor]
"""Maps n candidate captions and the index of each one's clean caption to the values (n,) that the attack maximizes."""
CandidateGenerator = Callable[[Sequence[tuple[str, Span]]], list[list[str]]]
"""Maps each (caption, word span) to substitutes for the word."""
WordImportanceFunction = Callable[[Sequence[str], Sequence[Sequence[Span]]], list[list[float]]]
"""Maps captions and their word spans to each word's importance, which is 0 for a word that the model does not read."""
TextConstraint = Callable[[Sequence[tuple[str, str]]], list[bool]]
"""Maps each (clean caption, adversarial caption) to whether the substitution is allowed."""
CaptionEditor = Callable[[Sequence[tuple[str, Span]]], list[list[str]]]
"""Maps each (caption, word span) to the allowed captions in which that word is changed."""

_MIN_EMBEDDING_DISTANCE = 1e-5


def replace_span(caption: str, span: Span, word: str) -> str:
    """Return `caption` with the characters at `span` replaced by `word`."""
    return caption[: span[0]] + word + caption[span[1] :]


def find_content_word_spans(caption: str) -> list[Span]:
    """Return the spans of the words of `caption` that are not stop words."""
    spans = find_word_spans(caption)
    return [(start, end) for start, end in spans if caption[start:end].casefold().replace("’", "'") not in STOP_WORDS]


def build_caption_editor(
    generate_candidates: CandidateGenerator, constraint: TextConstraint | None = None
) -> CaptionEditor:
    """Return an editor that substitutes the words of `generate_candidates`, within the budget and `constraint`."""

    def list_edited_captions(requests: Sequence[tuple[str, Span]]) -> list[list[str]]:
        candidates = [
            (index, text)
            for index, substitutes in enumerate(generate_candidates(requests))
            for text in (replace_span(*requests[index], substitute) for substitute in substitutes)
            if is_within_word_budget(requests[index][0], text, max_words=1)
        ]
        if constraint is not None:
            candidates = compress(candidates, constraint([(requests[index][0], text) for index, text in candidates]))
        edited_captions: list[list[str]] = [[] for _ in requests]
        for index, text in candidates:
            edited_captions[index].append(text)
        return edited_captions

    return list_edited_captions


def combine_editors(editors: Sequence[CaptionEditor]) -> CaptionEditor:
    """Return an editor that gives the edited captions of all `editors`."""
    return lambda requests: [
        list(chain.from_iterable(lists)) for lists in zip(*(editor(requests) for editor in editors), strict=True)
    ]


def chunk_objective(objective: TextObjective, size: int) -> TextObjective:
    """Return `objective` evaluated `size` candidates at a time, as the hidden states of all would not fit in memory."""
    return lambda texts, indices: torch.cat(
        [objective(texts[start : start + size], indices[start : start + size]) for start in range(0, len(texts), size)]
    )


def build_leave_one_out_importance(encode: Callable[[Sequence[str]], Encoded]) -> WordImportanceFunction:
    """Return a function that scores a word by the L2 distance that its deletion moves the embedding from `encode`."""

    def compute_importance(captions: Sequence[str], word_spans: Sequence[Sequence[Span]]) -> list[list[float]]:
        words = [(index, span) for index, spans in enumerate(word_spans) for span in spans]
        shortened = [" ".join(replace_span(captions[index], span, "").split()) for index, span in words]
        caption_indices = [index for index, _ in words]
        distances = (encode(shortened).embedding - encode(captions).embedding[caption_indices]).norm(dim=-1)
        distances = distances.where(distances > _MIN_EMBEDDING_DISTANCE, 0)
        return [chunk.tolist() for chunk in distances.split(list(map(len, word_spans)))]

    return compute_importance


def build_random_importance(seed: int) -> WordImportanceFunction:
    """Return a function that orders words by `seed` and their caption alone, so that edits reach every word."""

    def compute_importance(captions: Sequence[str], word_spans: Sequence[Sequence[Span]]) -> list[list[float]]:
        rngs = (random.Random(f"{seed} {caption}") for caption in captions)
        return [[1 + rng.random() for _ in spans] for rng, spans in zip(rngs, word_spans, strict=True)]

    return compute_importance


class WordSearch:
    """Substitutes one word in each of the clean `captions`. The word ranking and candidates are cached across searches.

    It tries `breadth` words per caption at a time, with the candidates of `edit_captions`.
    """

    def __init__(
        self,
        captions: Sequence[str],
        compute_importance: WordImportanceFunction,
        edit_captions: CaptionEditor,
        breadth: int = 1,
    ) -> None:
        self.captions, self._breadth = captions, breadth
        self._compute_importance, self._edit_captions = compute_importance, edit_captions
        self._ranked_spans: list[list[Span]] | None = None
        self._candidates: dict[tuple[int, Span], list[str]] = {}

    def rank_words(self) -> list[list[Span]]:
        """Return each caption's word spans by descending importance, without stop words and words of importance 0."""
        if self._ranked_spans is None:
            word_spans = list(map(find_content_word_spans, self.captions))
            if not any(word_spans):
                return word_spans
            self._ranked_spans = [
                [span for score, span in sorted(zip(scores, spans, strict=True), key=lambda item: -item[0]) if score]
                for scores, spans in zip(self._compute_importance(self.captions, word_spans), word_spans, strict=True)
            ]
        return self._ranked_spans

    def _get_candidates(self, words: list[tuple[int, Span]]) -> list[tuple[int, str]]:
        """Return (caption index, candidate caption) for each allowed substitution at `words`: (caption index, span)."""
        uncached = [word for word in words if word not in self._candidates]
        requests = [(self.captions[index], span) for index, span in uncached]
        edited_captions = self._edit_captions(requests)
        self._candidates.update(zip(uncached, edited_captions, strict=True))
        return [(index, text) for index, span in words for text in self._candidates[index, span]]

    def list_candidates(self) -> list[list[str]]:
        """Return, for each caption, the allowed edits at the words that the searches have tried."""
        candidates: list[list[str]] = [[] for _ in self.captions]
        for (index, _), texts in self._candidates.items():
            candidates[index] += texts
        return candidates

    def find_best_captions(self, objective: TextObjective, caption_indices: Sequence[int]) -> list[str]:
        """Return, for each of `caption_indices`, the candidate at its top-ranked words that maximizes `objective`.

        If none scores above the clean caption, the next words are tried, and finally the clean caption is returned.
        """
        best_captions = {index: self.captions[index] for index in caption_indices}
        clean_scores = objective(list(best_captions.values()), list(caption_indices)).tolist()
        best_scores = dict(zip(caption_indices, clean_scores, strict=True))
        ranked_spans, pending = self.rank_words(), caption_indices
        for start in count(0, self._breadth):
            pending = [
                index
                for index in pending
                if best_captions[index] == self.captions[index] and start < len(ranked_spans[index])
            ]
            if not pending:
                break
            words = [(index, span) for index in pending for span in ranked_spans[index][start : start + self._breadth]]
            if candidates := self._get_candidates(words):
                scores = objective([text for _, text in candidates], [index for index, _ in candidates])
                for (index, text), score in zip(candidates, scores.tolist(), strict=True):
                    if score > best_scores[index]:
                        best_captions[index], best_scores[index] = text, score
        return list(best_captions.values())
