"""What hardening changed beside robustness: accuracy outside the training data, and the fit of an existing index."""

from typing import Any, Self

from pydantic import BaseModel

from ..runtime.settings import wrap_validation_errors


class RetentionCheck(BaseModel):
    """Image-to-text R@1 in percent, which for class captions is zero-shot accuracy, on `images` images of `data`."""

    data: str
    images: int
    before: float
    after: float


class IndexCheck(BaseModel):
    """The mean cosines between old and new embeddings of `images` images, and text-to-image R@1 by cosine."""

    images: int
    is_held_out: bool
    image_cosine: float
    text_cosine: float
    recall_before: float
    recall_with_old_index: float
    """With the hardened model's queries and the original model's image embeddings."""
    recall_after: float


class DeploymentChecks(BaseModel):
    """The `deployment` field of a hardened model's record. A check that lacked its data is None."""

    retention: RetentionCheck | None = None
    index: IndexCheck | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any], source: object) -> Self | None:
        """Return the checks in a model's `record`, or None if it has none. An error names `source`."""
        with wrap_validation_errors(source):
            return cls.model_validate(record["deployment"]) if "deployment" in record else None

    def list_sentences(self) -> list[str]:
        """Return the checks as sentences for a report or a model card."""
        retention, index = self.retention, self.index
        sentences = ["Accuracy outside the training data was not measured: set data.retention, or --retention."]
        if retention:
            sentences = [
                f"Outside the training data, zero-shot accuracy (image-to-text R@1) on {retention.images} images of "
                f"{retention.data} went from {retention.before:.1f} to {retention.after:.1f}."
            ]
        if index is None:
            return [*sentences, "The embedding drift was not measured, because there were no clean images."]
        images = f"{index.images} {'validation' if index.is_held_out else 'training'} images"
        return [
            *sentences,
            f"On {images}, the mean cosine between old and new embeddings is {index.image_cosine:.3f} for images and "
            f"{index.text_cosine:.3f} for captions.",
            f"Among them, text-to-image R@1 by cosine was {index.recall_before:.1f}. It is "
            f"{index.recall_with_old_index:.1f} with new queries on the old image embeddings, and "
            f"{index.recall_after:.1f} after embedding the images again.",
        ]
