"""The spammer's objective: rank an unrelated image first for chosen queries."""

import random
from itertools import islice

import torch
from torch import Tensor

from ...data.word_spans import normalize_caption
from ...runtime.errors import VlarmorError
from ...runtime.seeds import derive_seed
from ..image.pgd import PixelObjective
from ..state import AttackState, average_per_image


def _sample_queries(state: AttackState, image_index: int) -> list[str]:
    """Sample the target queries of an image, without its true captions and independently of the surrogate."""
    pool, settings = state.resources.pool, state.settings
    assert pool is not None
    queries, count = state.resources.queries or pool.pairs.captions, settings.spam.queries_per_image
    true_captions = state.pairs.get_captions(image_index)
    for duplicate in pool.find_identical_images(state.pairs.image_digests[image_index]):
        true_captions += pool.pairs.get_captions(duplicate)
    excluded = set(map(normalize_caption, true_captions))
    rng = random.Random(derive_seed(settings.seed, "spam", state.pairs.keys[image_index]))
    sample_size = min(len(queries), 2 * count + len(pool.find_equal_captions(true_captions)) + len(excluded))
    sampled = dict.fromkeys(queries[index] for index in rng.sample(range(len(queries)), sample_size))
    if not (targets := list(islice((query for query in sampled if normalize_caption(query) not in excluded), count))):
        raise VlarmorError(f"{state.pairs.names[image_index]}: every spam query is one of its own captions")
    return targets


def build_spam_objective(state: AttackState) -> PixelObjective:
    """Return a smooth count of an image's target queries for which it outranks the pool. They go into `metadata`."""
    pool, model = state.resources.pool, state.model
    assert pool is not None
    targets = [_sample_queries(state, index) for index in range(len(state.pairs))]
    for metadata, queries in zip(state.metadata, targets, strict=True):
        metadata["target_queries"] = queries
    text = state.encode_texts([query for queries in targets for query in queries])
    query_to_image = torch.tensor(
        [index for index, queries in enumerate(targets) for _ in queries], device=model.device
    )
    top_scores = pool.score_scale * (text.embedding @ pool.images.to(model.device).T).amax(1)

    def objective(pixels: Tensor) -> Tensor:
        scores = model.compute_pair_scores(model.encode_images(pixels), text, query_to_image, pool.score_scale)
        # A query counts less once the image is well ahead, which leaves the budget for the others.
        return average_per_image(-torch.nn.functional.softplus(top_scores - scores), query_to_image, len(targets))

    return objective
