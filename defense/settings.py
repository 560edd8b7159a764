"""The `train` section of a recipe. Importing this module does not import torch."""

from math import sqrt
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ..runtime.settings import Number
from ..training.settings import Fraction, NonNegativeNumber, TrainSettings
from .methods import METHODS

if TYPE_CHECKING:  # A type checker cannot evaluate a computed Literal.
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]
EncoderName = Literal["image", "text", "fusion"]

_TUNED_LR = 2e-5
_TUNED_BATCH_SIZE = 8
_MAX_BATCH_RATIO = 4
_MAX_STEPS_AT_TUNED_LR = 1000


class HardenSettings(TrainSettings):
    """If `lr`, `refresh_steps`, `adversarial_captions` or `refresh_captions` is None, `method` has a default."""

    supports_zero_3: ClassVar[bool] = True

    method: MethodName = "vlarmor"
    lr: Annotated[Number, Field(gt=0)] | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    text_lr_scale: Annotated[Number, Field(gt=0)] = 2.5
    """The learning rate of the text encoder, as a multiple of `lr`."""
    refresh_steps: NonNegativeInt | None = None
    """PGD steps that update each perturbation against the current weights."""
    start: Literal["stored", "random"] = "stored"
    """The initial perturbation of those steps. The published methods always use a random start."""
    eps_warmup: Fraction = 0.3
    """The fraction of steps over which the budget grows to eps. Starting at the full budget can collapse a model."""
    captions_per_image: PositiveInt = 4
    """Captions per image that pass through the text encoder, resampled at each step."""
    adversarial_captions: Fraction | None = None
    """The fraction of sampled captions that are replaced by their adversarial version."""
    typos: NonNegativeInt = 3
    """The maximum number of words that are misspelled in an adversarial caption, beyond its stored edit."""
    refresh_captions: Fraction | None = None
    """The fraction of adversarial captions whose word substitution is searched again against the current weights."""
    masked_lm: str | None = None
    synonyms: str | None = None
    judge: str | None = None
    """The masked LM, the lexicon and the NLI model of that search. If None, those that generated the shards."""
    anchor: NonNegativeNumber = 10.0
    """The weight of the losses that keep embeddings close to the original model's clean embeddings."""
    sharpness: Annotated[Number, Field(gt=0)] = 3.0
    """The maximum standard deviation of the contrastive logits. It sets the temperature."""
    denoise: NonNegativeNumber = 14.0
    """The noise level, in multiples of eps, of the Wiener filter that initializes the first convolution."""
    bank: NonNegativeInt = 5000
    """The number of shard captions, embedded once by the original model, that are negatives for every image."""
    image_bank: NonNegativeInt = 4096
    """The number of shard images, embedded once by the original model, that are negatives for every caption."""
    hard_negatives: bool = True
    """Whether the hard negative captions stored in the shards are used as additional negatives."""
    weights: tuple[Annotated[Number, Field(gt=0)], ...] | None = None
    """The sampling weight of each shard set. If None, its sample count."""
    frozen: tuple[EncoderName, ...] = ()
    lora: NonNegativeInt = 0
    """The rank of the LoRA adapters that are trained instead of the weights, and merged on export."""
    gradient_checkpointing: bool = False
    validations: PositiveInt = 4
    """The number of evenly spaced checkpoints that are validated as candidates for export."""
    max_retention_drop: NonNegativeNumber = 5.0
    """The maximum drop of the exported weights in accuracy on the retention data, in percentage points."""
    max_minutes: Annotated[Number, Field(gt=0)] | None = None
    """If `epochs` would take longer, the schedule is shortened to this. Validation and export are not counted."""
    max_clean_drop: NonNegativeNumber = 3.0
    """The maximum drop of the exported weights in mean clean R@1 on validation data, in percentage points."""

    def compute_peak_lr(self, step_count: int, rank_count: int) -> float:
        """Return `lr`, or the tuned rate, scaled for the global batch size and reduced for a long run.

        The noise of Adam's updates adds up with the square root of `step_count`, and falls with that of the batch size.
        """
        batch_ratio = min(_MAX_BATCH_RATIO, self.batch_size * self.accumulate * rank_count / _TUNED_BATCH_SIZE)
        return self.lr or _TUNED_LR * sqrt(batch_ratio * min(1, _MAX_STEPS_AT_TUNED_LR / step_count))
