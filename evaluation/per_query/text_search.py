"""The search for the edits of single queries' captions. It spends its budget on the words whose edits harm most."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import inf

from ...attacks.text.search import CaptionEditor, find_content_word_spans
from ...data.word_spans import Span
from ...models.base import Encoded
from .gallery import Attempt, Gallery, Query, score_in_batches
from .witnesses import WitnessTable

_MIN_WORDS_PER_ROUND = 2


@dataclass
class _CaptionEdits:
    """The edits of one caption, which all its queries share."""

    tried: list[tuple[int, str]]
    """The word index and the text of each edit. The first is the clean text."""
    untried: list[list[str]]
    """For each word, the edits that have not been encoded."""
    budget: int
    round_index: int = 0

    @property
    def is_exhausted(self) -> bool:
        return not (self.budget and any(self.untried))

    def start_round(self, harms: Sequence[float]) -> None:
        """Try twice as many edits per word on half as many words: those with the highest `harms` among `tried`."""
        word_harms = defaultdict[int, float](lambda: -inf)
        for (word, _), harm in zip(self.tried, harms, strict=False):
            word_harms[word] = max(word_harms[word], harm)
        words = [word for word, edits in enumerate(self.untried) if edits]
        if self.round_index:
            words.sort(key=lambda word: -word_harms[word])
        for word in words[: max(_MIN_WORDS_PER_ROUND, -(-len(words) >> self.round_index))]:
            count = min(self.budget, 1 << self.round_index, len(self.untried[word]))
            self.tried += ((word, text) for text in self.untried[word][:count])
            self.untried[word], self.budget = self.untried[word][count:], self.budget - count
        self.round_index += 1


@dataclass(frozen=True)
class TextSearch:
    """Tries, per caption, up to `budget` edits of `sampled_editor` and all edits of `exhaustive_editor`."""

    gallery: Gallery
    budget: int
    sampled_editor: CaptionEditor
    exhaustive_editor: CaptionEditor | None = None
    _edits: dict[int, _CaptionEdits] = field(default_factory=dict, init=False)

    def _apply_editor(
        self, editor: CaptionEditor | None, spans: dict[int, list[Span]], max_words: int | None = None
    ) -> dict[int, list[list[str]]]:
        """Return the edits of `editor` for the first `max_words` of `spans`, by caption index and word."""
        captions = self.gallery.clean.captions
        requests = [(captions[index], span) for index, word_spans in spans.items() for span in word_spans[:max_words]]
        edits = iter(editor(requests) if editor else [])
        return {index: list(islice(edits, len(word_spans[:max_words]))) for index, word_spans in spans.items()}

    def _generate_edits(self, caption_indices: Sequence[int]) -> None:
        captions = self.gallery.clean.captions
        new_indices = (index for index in caption_indices if index not in self._edits)
        spans = {index: find_content_word_spans(captions[index]) for index in new_indices}
        # The first round spends the whole budget on a caption with more words than that.
        sampled = self._apply_editor(self.sampled_editor, spans, self.budget)
        for index, edits_by_word in self._apply_editor(self.exhaustive_editor, spans).items():
            tried = [(word, text) for word, texts in enumerate(edits_by_word) for text in texts]
            self._edits[index] = _CaptionEdits([(-1, captions[index]), *tried], sampled[index], self.budget)

    def run(self, table: WitnessTable, queries: Sequence[Query]) -> None:
        """Edit the captions of `queries` against the images of their best witnesses, and update `table`.

        An image query is a hit while any of its captions is, so only its best caption gets new edits in a round.
        """
        if not queries:
            return
        self._generate_edits([index for query in queries for index in query.caption_indices])
        starts, slots = {query: table.best[query] for query in queries}, {query: i for i, query in enumerate(queries)}
        image = Encoded.cat([witness.image for witness in starts.values()])
        harms: dict[tuple[Query, int, int], list[float]] = {}
        """The harm of each tried edit, by query, caption index and cutoff."""
        checked = {query: witness.captions for query, witness in starts.items()}
        while queries:
            keys = {
                query: [(query, index, table.get_cutoff(query)) for index in query.caption_indices] for query in queries
            }
            unscored = [
                (key, Attempt(query, (text,), slots[query], key[2]))
                for query in queries
                for key in keys[query]
                for _, text in self._edits[key[1]].tried[len(harms.setdefault(key, [])) :]
            ]
            scores = self.gallery.score_edits(image, [attempt for _, attempt in unscored])
            for (key, _), harm in zip(unscored, scores, strict=True):
                harms[key].append(harm)
            best_captions = {
                query: tuple(self._edits[key[1]].tried[harms[key].index(max(harms[key]))][1] for key in keys[query])
                for query in queries
            }
            inputs = [
                (query, texts, starts[query].image) for query, texts in best_captions.items() if texts != checked[query]
            ]
            checked |= best_captions
            table.update(
                (query, replace(starts[query], outcome=outcome, captions=texts))
                for (query, texts, _), outcome in zip(inputs, score_in_batches(self.gallery, inputs), strict=True)
            )
            queries = [
                query for query in queries if table.is_pending(query) and self._advance(table, keys[query], harms)
            ]

    def _advance(
        self,
        table: WitnessTable,
        keys: Sequence[tuple[Query, int, int]],
        harms: dict[tuple[Query, int, int], list[float]],
    ) -> bool:
        """Start a round on a query's best caption unless it has unscored edits. Return whether work remains."""
        query, index, cutoff = key = min(keys, key=lambda key: max(harms[key]))
        edits = self._edits[index]
        if cutoff != table.get_cutoff(query) or len(harms[key]) < len(edits.tried):
            return True
        if edits.is_exhausted:
            return False
        edits.start_round(harms[key])
        return True
