"""Cross-task evaluation: the effect of adversarial images from a retrieval attack on a captioning model."""

import numpy as np
from pydantic import BaseModel
from sacrebleu import BLEU, CHRF

from ..data.shards.reader import ShardSet
from ..data.threat_model import ThreatModel
from ..models.captioners import Captioner
from ..models.specs import get_model_label
from ..runtime.distributed import map_across_ranks, run_on_main_process
from ..runtime.files import read_json, write_json
from ..runtime.output_directory import lock_output_directory
from ..runtime.progress import track_progress
from ..runtime.settings import wrap_validation_errors
from ..runtime.storage import StoragePath
from .bootstrap import bootstrap_mean, summarize_bootstrap
from .reporting.table import TextTable, format_difference, format_estimate
from .results import Estimate

CAPTIONS_FILE = "captions.json"
_PREDICTION_FIELDS = "clean", "adversarial"


class CaptionPrediction(BaseModel):
    """One image's reference `captions`, and the captions predicted for its `clean` and `adversarial` versions.

    A prediction is empty if the captioner refused or returned no text.
    """

    name: str
    captions: list[str]
    clean: str
    adversarial: str


class CaptionScore(BaseModel):
    """A metric from 0 to 100, averaged over the images with both predictions. `change` is adversarial minus clean."""

    clean: Estimate | None
    adversarial: Estimate | None
    change: Estimate | None


class CaptioningResults(BaseModel):
    """The schema of captions.json: `scores` by metric name, and the predictions for all `images`."""

    format_version: int = 1
    captioner: dict[str, str]
    attack: str
    source: str
    threat_model: ThreatModel
    scores: dict[str, CaptionScore]
    images: list[CaptionPrediction]
    refusal_counts: dict[str, int] = {}
    """The number of empty predictions, under the keys `clean` and `adversarial`."""

    def to_table(self) -> TextTable:
        """Return a table with one row per metric. Its title includes any refusal counts."""
        rows = [
            [
                name,
                format_estimate(score.clean, with_interval=True),
                format_estimate(score.adversarial, with_interval=True),
                format_difference(score.change),
            ]
            for name, score in self.scores.items()
        ]
        title = f"{self.captioner['model']} on {len(self.images)} images, under {self.attack} on {self.source}"
        if any(self.refusal_counts.values()):
            counts = " and ".join(f"{count} {field}" for field, count in self.refusal_counts.items())
            title += f". It refused {counts} images; the scores omit both versions of those images"
        return TextTable(title, ["Metric against the reference captions", "Clean", "Adversarial", "Change"], rows)


def _score_predictions(metric: BLEU | CHRF, predictions: list[CaptionPrediction]) -> CaptionScore:
    complete = [prediction for prediction in predictions if prediction.clean and prediction.adversarial]
    if not complete:
        return CaptionScore(clean=None, adversarial=None, change=None)

    def bootstrap_score(field: str) -> np.ndarray:
        scores = [metric.sentence_score(getattr(prediction, field), prediction.captions) for prediction in complete]
        return bootstrap_mean(np.array([score.score for score in scores]))

    clean, adversarial = map(bootstrap_score, _PREDICTION_FIELDS)
    return CaptionScore(
        clean=summarize_bootstrap(clean),
        adversarial=summarize_bootstrap(adversarial),
        change=summarize_bootstrap(adversarial - clean),
    )


def evaluate_captioner(
    captioner: Captioner, shards: ShardSet, output_directory: StoragePath, limit: int | None = None
) -> CaptioningResults:
    """Caption the clean and adversarial versions of the first `limit` images of `shards`, and write captions.json.

    Predictions are stored per image in `output_directory`, so a resumed run repeats no finished request.
    Raises VlarmorError if `shards` has no clean images.
    """
    shards.require_clean_images("the comparison needs")

    def predict_captions(indices: range) -> list[CaptionPrediction]:
        predictions = []
        with track_progress("Captioning", len(indices)) as advance:
            for index in indices:
                if not (path := output_directory / "answers" / f"{index}.json").exists():
                    sample = shards[index]
                    texts = {"clean": captioner(sample.get_image(False)), "adversarial": captioner(sample.adversarial)}
                    write_json(path, {"name": sample.name, "captions": sample.captions, **texts})
                with wrap_validation_errors(path):
                    predictions.append(CaptionPrediction.model_validate(read_json(path)))
                advance(1)
        return predictions

    with lock_output_directory(output_directory, {"captioner": captioner.identity, "shards": shards.digest}):
        predictions = map_across_ranks(min(limit or len(shards), len(shards)), predict_captions)
        metrics = {"chrF": CHRF(lowercase=True), "BLEU-4": BLEU(lowercase=True, effective_order=True)}
        results = CaptioningResults(
            captioner=captioner.identity,
            attack=shards.manifest.attack["name"],
            source=get_model_label(shards.manifest.surrogate.name),
            threat_model=shards.manifest.threat_model,
            scores={name: _score_predictions(metric, predictions) for name, metric in metrics.items()},
            images=predictions,
            refusal_counts={
                field: sum(not getattr(prediction, field) for prediction in predictions) for field in _PREDICTION_FIELDS
            },
        )
        run_on_main_process(lambda: write_json(output_directory / CAPTIONS_FILE, results.model_dump(mode="json")))
    return results
