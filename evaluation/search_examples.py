"""Text queries with their first results, clean and attacked, sampled in proportion to their outcomes."""

import io
from base64 import b64encode
from collections.abc import Sequence
from typing import NamedTuple

from ..data.images import open_image
from ..data.pairs import Pairs
from .metrics import classify_queries
from .per_query.search import SearchResult
from .results import SearchExample, SearchExamples, SearchPanel, Trial

_THUMBNAIL_SIZE = 128, 128


class SearchedTrial(NamedTuple):
    """A worst-case `trial`, with the per-query search `result` and its `attacker` that the trial includes."""

    trial: Trial
    result: SearchResult
    attacker: str


def allocate_proportionally(counts: Sequence[int], total: int) -> list[int]:
    """Split `total`, or `sum(counts)` if that is less, in proportion to `counts` by the largest remainders."""
    total = min(total, sum(counts))
    quotas = [divmod(count * total, sum(counts)) for count in counts]
    by_remainder = sorted(range(len(counts)), key=lambda index: -quotas[index][1])
    rounded_up = by_remainder[: total - sum(quotient for quotient, _ in quotas)]
    return [quotient + (index in rounded_up) for index, (quotient, _) in enumerate(quotas)]


def _encode_thumbnail(pairs: Pairs, image_index: int) -> str:
    (image := open_image(pairs.images[image_index]).copy()).thumbnail(_THUMBNAIL_SIZE)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return b64encode(buffer.getvalue()).decode()


def collect_search_examples(searches: Sequence[SearchedTrial], pairs: Pairs, count: int) -> SearchExamples:
    """Return about `count` text queries of `pairs` under each of `searches`, which has one entry per stage.

    Each outcome gets its share of `count`, filled with evenly spaced queries.
    """
    witnesses = [
        (trial, is_attacked, result.list_witnesses(attacker if is_attacked else "clean", "ir"))
        for trial, result, attacker in searches
        for is_attacked in (False, True)
    ]
    groups, clean = classify_queries([search.trial for search in searches]), searches[0].result.clean

    def has_witnesses(index: int) -> bool:
        """A query that only an attack outside the search breaks has no stored results."""
        return all(
            (stored[index].rank == 0) == ((trial.attacked if is_attacked else trial.clean).ir[index] == 0)
            for trial, is_attacked, stored in witnesses
        )

    def build_panels(index: int) -> list[SearchPanel]:
        return [
            SearchPanel(
                stage=trial.stage,
                is_attacked=is_attacked,
                query=stored[index].captions[0],
                is_perturbed=stored[index].image is not None,
                rank=stored[index].rank,
                top=stored[index].top,
                matches=[clean.is_true_match(image_index, index) for image_index in stored[index].top],
            )
            for trial, is_attacked, stored in witnesses
        ]

    examples, shares = [], allocate_proportionally([len(indices) for indices in groups.values()], count)
    for (outcome, indices), share in zip(groups.items(), shares, strict=True):
        indices = list(filter(has_witnesses, indices))
        for position in range(share := min(share, len(indices))):
            index = indices[position * len(indices) // share]
            image_index = clean.caption_to_image[index]
            examples.append(SearchExample(outcome=outcome, image_index=image_index, panels=build_panels(index)))
    shown = {index for example in examples for panel in example.panels for index in (example.image_index, *panel.top)}
    return SearchExamples(
        attack=searches[0].trial.attack,
        outcome_counts={outcome: len(indices) for outcome, indices in groups.items()},
        examples=examples,
        thumbnails={index: _encode_thumbnail(pairs, index) for index in sorted(shown)},
    )
