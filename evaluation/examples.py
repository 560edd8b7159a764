"""Clean and attacked samples with their top retrieved caption, for the report."""

from base64 import b64encode

from ..data.shards.reader import ShardSet
from ..data.shards.sample import encode_png
from .results import Example, RetrievalExample, Stage
from .retrieval_set import RetrievalSet
from .scoring import RetrievalEvaluator


def _build_retrieval_example(
    evaluator: RetrievalEvaluator, retrieval_set: RetrievalSet, image_index: int
) -> RetrievalExample:
    caption_index = evaluator.retrieve_top_caption(retrieval_set, image_index)
    return RetrievalExample(
        png=b64encode(encode_png(retrieval_set.load_image(image_index))).decode(),
        caption=retrieval_set.captions[retrieval_set.caption_to_image.index(image_index)],
        answer=retrieval_set.captions[caption_index],
        right=retrieval_set.is_true_match(image_index, caption_index),
    )


def collect_examples(evaluator: RetrievalEvaluator, shards: ShardSet, stage: Stage, count: int) -> list[Example]:
    """Return the first `count` samples of `shards` as examples, so that none is selected by its outcome."""
    if not count:
        return []
    clean, attacked = evaluator.get_retrieval_sets(shards)
    return [
        Example(
            name=shards[index].name,
            stage=stage,
            attack=shards.manifest.attack["name"],
            clean=_build_retrieval_example(evaluator, clean, index),
            attacked=_build_retrieval_example(evaluator, attacked, index),
        )
        for index in range(min(count, len(shards)))
    ]
