"""The order of the searches that give each attacker's witnesses for a range of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..metrics import DIRECTIONS
from ..results import Direction
from .gallery import Gallery, Query
from .image_search import ImageSearch, Run
from .text_search import TextSearch
from .witnesses import Witness, WitnessTable

_TARGET_COUNT = 3
_SHARED_STEPS_DIVISOR, _TARGETED_STEPS_DIVISOR = 2, 5
"""The longest run's steps, divided by these, are the steps of an image's shared run and of a targeted run."""


@dataclass(frozen=True)
class SearchPlan:
    """The attackers and the effort of a search. With the inputs, it determines the witnesses."""

    attackers: tuple[str, ...]
    """Of `image`, `text`, `joint` and `word`."""
    word_perturbs_images: bool
    """Whether `word` extends `joint`. Otherwise it extends `text`."""
    directions: tuple[Direction, ...]
    steps: tuple[int, ...]
    reach: float | None
    depth: int
    seed: int


@dataclass(frozen=True)
class Pass:
    """One search over the pending queries: the number of images that it attacked, and the hits at rank 1 after it."""

    attack: str
    modality: str
    steps: int | None
    image_count: int
    hit_counts: list[int]
    """One per direction."""


@dataclass
class AttackerSearch:
    """The searches of one attacker, which update `table` and are recorded in `passes`."""

    plan: SearchPlan
    table: WitnessTable
    modality: str
    passes: list[Pass] = field(default_factory=list)

    def _record(self, attack: str, steps: int | None, queries: Sequence[Query]) -> None:
        hits = [query.direction for query, witness in self.table.best.items() if witness.outcome.rank == 0]
        image_count = len({query.image_index for query in queries})
        self.passes.append(Pass(attack, self.modality, steps, image_count, list(map(hits.count, DIRECTIONS))))

    def _select_close_queries(self, previous: dict[Query, Witness], divisor: int = 1) -> list[Query]:
        """Return the pending queries whose progress since their `previous` witness is within `plan.reach`."""
        table, reach = self.table, self.plan.reach
        return [
            query
            for query, witness in previous.items()
            if table.is_pending(query) and (reach is None or table.is_within_reach(query, witness, reach / divisor))
        ]

    def edit_captions(self, search: TextSearch) -> None:
        """Search the edits of every pending query."""
        search.run(self.table, queries := self.table.list_pending(self.plan.directions))
        self._record("caption edits", None, queries)

    def perturb_jointly(self, search: ImageSearch) -> dict[int, Tensor]:
        """Optimize one perturbation per image for all its pending queries, and return the best by image index."""
        queries_by_image: dict[int, list[Query]] = {}
        for query in (queries := self.table.list_pending(DIRECTIONS)):
            queries_by_image.setdefault(query.image_index, []).append(query)
        runs = {index: Run(image_queries) for index, image_queries in queries_by_image.items()}
        steps = -(-max(self.plan.steps) // _SHARED_STEPS_DIVISOR)
        search.run(self.table, list(runs.values()), steps, (self.plan.seed, "shared"))
        self._record("one perturbation per image", steps, queries)
        return {index: run.best[1] for index, run in runs.items() if run.best}

    def perturb_separately(self, search: ImageSearch, text_search: TextSearch | None = None) -> None:
        """Run PGD per query for each of `plan.steps`, then toward single negatives, with `text_search` in between.

        A run continues from the best witness, on the queries that the previous run brought close enough. A repeated
        step count is a restart from a random point, on all pending queries.
        """
        table, plan = self.table, self.plan
        previous = initial = {query: table.best[query] for query in table.list_pending(plan.directions)}
        for index, steps in enumerate(plan.steps):
            is_restart = steps in plan.steps[:index]
            queries = (
                self._select_close_queries(previous)
                if index and not is_restart
                else table.list_pending(plan.directions)
            )
            previous = {query: table.best[query] for query in queries}
            runs = [Run([query], None if is_restart else table.best[query].pixels) for query in queries]
            search.run(table, runs, steps, (plan.seed, self.modality, index))
            if text_search:
                text_search.run(table, list(filter(table.is_pending, queries)))
            self._record("margin per query", steps, queries)
        # Only an image query chooses its negative: a caption's negatives are clean images, with constant scores.
        steps, attacked = -(-max(plan.steps) // _TARGETED_STEPS_DIVISOR), []
        for position in range(_TARGET_COUNT):
            runs = [
                Run([query], table.best[query].pixels, negatives[position])
                for query in self._select_close_queries(initial, divisor=2)
                if query.direction == "tr" and position < len(negatives := table.clean[query].outcome.negatives)
            ]
            search.run(table, runs, steps, (plan.seed, self.modality, "targeted"))
            attacked += (run.queries[0] for run in runs)
        self._record("targeted per query", steps, attacked)


@torch.no_grad()
def search_images(
    plan: SearchPlan,
    gallery: Gallery,
    image_indices: range,
    image_search: ImageSearch,
    build_text_search: Callable[[str], TextSearch],
) -> tuple[dict[str, AttackerSearch], dict[int, Tensor]]:
    """Return the search of each of `plan.attackers` and of `clean`, and the single best perturbation of each image.

    `build_text_search` takes `text` or `word`. An attacker starts from the witnesses of those that it includes.
    """
    gallery.clear_caption_caches()
    clean, uploads = WitnessTable.from_gallery(gallery, image_indices, plan.depth), {}
    searches = {"clean": AttackerSearch(plan, clean, "")}
    if "image" in plan.attackers:
        search = searches["image"] = AttackerSearch(plan, clean.copy(), "image")
        uploads = search.perturb_jointly(image_search)
        search.perturb_separately(image_search)
    if "text" in plan.attackers:
        searches["text"] = AttackerSearch(plan, clean.copy(), "text")
        searches["text"].edit_captions(text_search := build_text_search("text"))
        if "joint" in plan.attackers:
            search = searches["joint"] = AttackerSearch(plan, searches["image"].table.copy(), "both")
            # A pending query continues from its perturbed image, for which the edits are searched next.
            text_witnesses, table = searches["text"].table.best.items(), search.table
            table.update(item for item in text_witnesses if item[1].level > table.best[item[0]].level)
            search.edit_captions(text_search)
            search.perturb_separately(image_search, text_search)
    if "word" in plan.attackers:
        included = searches["joint" if plan.word_perturbs_images else "text"]
        search = searches["word"] = AttackerSearch(plan, included.table.copy(), included.modality)
        search.edit_captions(text_search := build_text_search("word"))
        if plan.word_perturbs_images:
            search.perturb_separately(image_search, text_search)
    return searches, uploads
