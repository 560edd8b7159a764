"""Settings of the training loop. Importing this module does not import torch."""

from math import ceil
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveInt

from ..runtime.settings import Number, Settings

NonNegativeNumber = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


class TrainSettings(Settings):
    """Optimizer, schedule, distribution and checkpoint settings that all training runs share."""

    supports_zero_3: ClassVar[bool] = False
    """Whether the caller gathers partitioned weights before it reads them."""

    epochs: Annotated[Number, Field(gt=0)] = 2
    batch_size: PositiveInt = 16
    """Images per rank, each with its captions."""
    accumulate: PositiveInt = 1
    """Batches per optimizer step."""
    lr: Annotated[Number, Field(gt=0)] = 2e-5
    weight_decay: NonNegativeNumber = 0.02
    warmup: Fraction = 0.1
    """The fraction of steps with a linear learning rate warmup. Cosine decay follows."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    """1, 2 or 3 trains through DeepSpeed's ZeRO. 0 uses DDP if there are several ranks."""
    log_with: tuple[str, ...] = ()
    """Accelerate's trackers, such as `tensorboard` or `wandb`."""
    checkpoint_minutes: NonNegativeNumber = 10
    seed: int = 0

    def compute_step_count(self, image_count: int, rank_count: int) -> int:
        """Return the number of optimizer steps for `epochs` passes over `image_count` images on `rank_count` ranks."""
        return ceil(self.epochs * image_count / (self.batch_size * self.accumulate * rank_count))

    def compute_peak_lr(self, step_count: int, rank_count: int) -> float:
        """Return the learning rate at the end of the warmup, for a run of `step_count` steps on `rank_count` ranks."""
        return self.lr


class ContrastiveSettings(TrainSettings):
    """Settings of contrastive training on clean pairs."""

    epochs: Annotated[Number, Field(gt=0)] = 25
    batch_size: PositiveInt = 256
    lr: Annotated[Number, Field(gt=0)] = 2e-3
    captions_per_image: PositiveInt = 5
    """The maximum number of captions per image, resampled at each step."""
    frozen: tuple[Literal["image", "text"], ...] = ("image", "text")
    """The towers that are not trained. Their outputs are cached."""
