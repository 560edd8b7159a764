"""The spammer's success: the rank of each uploaded image for its target queries, in a clean gallery."""

from typing import Any

from ..data.shards.reader import ShardSet
from ..models.specs import get_model_label
from ..runtime.devices import set_fp32_precision
from ..runtime.distributed import run_on_main_process
from .per_query.gallery import Gallery
from .results import SpamTrial, Stage
from .retrieval_set import RetrievalSet
from .scoring import RetrievalEvaluator


def run_spam_trial(
    evaluator: RetrievalEvaluator, shards: ShardSet, gallery_set: RetrievalSet, stage: Stage | None = None
) -> SpamTrial:
    """Rank each image of the spam `shards`, clean and perturbed, in place of its entry in `gallery_set`.

    If `stage` is None, it is inferred from the model's record. All ranks must call this.
    """
    model, manifest = evaluator.model, shards.manifest
    gallery = Gallery(model, gallery_set, *evaluator.embed_set(gallery_set))
    index_by_key = {key: index for index, key in enumerate(gallery_set.keys)}

    def rank_uploads() -> dict[str, Any]:
        image_indices = [index_by_key[key] for key in shards.iter_keys()]
        queries = [sample.target_queries for sample in shards]
        with set_fp32_precision("fp32"):
            return {
                "query_to_image": [index for index, image_queries in enumerate(queries) for _ in image_queries],
                "clean": gallery.rank_uploads(lambda index: shards[index].get_image(False), image_indices, queries),
                "attacked": gallery.rank_uploads(lambda index: shards[index].get_image(True), image_indices, queries),
            }

    return SpamTrial(
        model=model.name,
        stage=stage or ("after" if model.is_hardened else "before"),
        setting=evaluator.infer_setting(manifest),
        attack=manifest.attack["name"],
        source=get_model_label(manifest.surrogate.name),
        model_sha256=evaluator.sha256,
        threat_model=manifest.threat_model,
        queries_per_image=manifest.attack["spam"]["queries_per_image"],
        gallery_size=len(gallery_set.keys),
        **run_on_main_process(rank_uploads),
    )
