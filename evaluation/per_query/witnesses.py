"""The strongest adversarial example that a search has found for each query."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ...attacks.objectives.margin import MASKED_SCORE
from ...models.base import Encoded
from ..metrics import RECALL_KS
from .gallery import Gallery, Outcome, Query, score_in_batches


@dataclass(frozen=True)
class Witness:
    """The inputs under which a query has `outcome`."""

    outcome: Outcome
    captions: tuple[str, ...]
    image: Encoded
    pixels: Tensor | None = None
    """The uint8 (3, height, width) image on the CPU, or None for the clean one."""

    @property
    def level(self) -> int:
        """The number of cutoffs in `RECALL_KS` at which the query is a miss."""
        return bisect_right(RECALL_KS, self.outcome.rank)

    @property
    def strength(self) -> tuple[int, float]:
        """A sort key: `level`, and then the margin at the next cutoff."""
        return self.level, self.outcome.margins[min(self.level, len(RECALL_KS) - 1)]


@dataclass(frozen=True)
class WitnessTable:
    """The `clean` and the `best` witness of some queries. A query is done once its rank reaches `depth`."""

    clean: dict[Query, Witness]
    best: dict[Query, Witness]
    depth: int

    @classmethod
    def from_gallery(cls, gallery: Gallery, image_indices: range, depth: int) -> Self:
        """Return the clean table of the queries of `image_indices`."""
        queries, encoded = gallery.list_queries(image_indices), gallery.encode_clean_images(image_indices)
        images = {index: encoded[row : row + 1] for row, index in enumerate(image_indices)}
        inputs = [
            (query, tuple(gallery.clean.captions[index] for index in query.caption_indices), images[query.image_index])
            for query in queries
        ]
        witnesses = {
            query: Witness(outcome, captions, image)
            for (query, captions, image), outcome in zip(inputs, score_in_batches(gallery, inputs), strict=True)
        }
        return cls(witnesses, dict(witnesses), depth)

    def copy(self) -> "WitnessTable":
        """Return a table whose updates do not affect this one."""
        return WitnessTable(self.clean, dict(self.best), self.depth)

    def update(self, witnesses: Iterable[tuple[Query, Witness]]) -> None:
        """Keep those of `witnesses` that are stronger than their query's best."""
        for query, witness in witnesses:
            if witness.strength > self.best[query].strength:
                self.best[query] = witness

    def is_pending(self, query: Query) -> bool:
        """Return whether `query` is still a hit at `depth`, and has enough negatives to become a miss at its cutoff."""
        witness = self.best[query]
        return witness.outcome.rank < self.depth and witness.strength[1] > MASKED_SCORE / 2

    def list_pending(self, directions: Sequence[str]) -> list[Query]:
        """Return the pending queries of `directions`."""
        return [query for query in self.best if query.direction in directions and self.is_pending(query)]

    def get_cutoff(self, query: Query) -> int:
        """Return the smallest k of `RECALL_KS` at which `query` is still a hit, or else `depth`."""
        return RECALL_KS[min(self.best[query].level, RECALL_KS.index(self.depth))]

    def is_within_reach(self, query: Query, previous: Witness, reach: float) -> bool:
        """Return whether the margin that `query` has left is at most `reach` times what it lost since `previous`."""
        level, margin = self.best[query].strength
        return -margin <= reach * (margin - previous.outcome.margins[level])
