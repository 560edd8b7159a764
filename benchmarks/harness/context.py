"""The inputs and the result type of the suites that `speed.py` runs."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from vlarmor.attacks import Attack, AttackSettings, write_shards
from vlarmor.data import DataSettings, Pairs, ShardSet, load_pairs
from vlarmor.models import RetrievalModel, load_model
from vlarmor.models.batching import infer_image_batch_size
from vlarmor.models.downloads import load_tokenizer

from . import random_models
from .common import DEVICE, SHARD_SIZE, time_call, warm_up


class Timing(NamedTuple):
    """The seconds that one workload takes in vlarmor and, if it has one, in a baseline."""

    workload: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None

    def format_cells(self) -> list[str]:
        """Return the table cells: workload, seconds, baseline, baseline seconds and speedup."""
        cells = [self.workload, f"{self.seconds:.3g}", self.baseline]
        if self.baseline_seconds is None:
            return [*cells, "", ""]
        return [*cells, f"{self.baseline_seconds:.3g}", f"{self.baseline_seconds / self.seconds:.2f}"]


@dataclass(frozen=True)
class BenchmarkContext:
    """The data and directories that every suite shares."""

    train_path: str
    test_path: str
    reference_directory: Path
    temporary_directory: Path
    pool: Pairs
    pairs: Pairs
    """The test pairs in reverse order, because no setting was tuned on the last test images."""

    @classmethod
    def load(cls, train_path: str, test_path: str, reference_directory: Path, temporary_directory: Path) -> Self:
        """Read the first 1,000 images of `train_path` as the pool, and all of `test_path`."""
        pool, test_pairs = load_pairs(DataSettings(path=train_path, limit=1000)), load_pairs(test_path)
        pairs = test_pairs.select(reversed(range(len(test_pairs))))
        return cls(train_path, test_path, reference_directory, temporary_directory, pool, pairs)

    def make_directory(self) -> Path:
        """Create an empty directory inside `temporary_directory`."""
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def build_model(self, name: str) -> RetrievalModel:
        """Return a warmed-up model: pretrained `SigLIP`, or random `ALBEF`, `BLIP` or an open_clip architecture."""
        if name == "SigLIP":
            model = load_model("siglip")
        elif name == "ALBEF":
            model = random_models.build_albef(tokenizer=load_tokenizer(AttackSettings().masked_lm))
        elif name == "BLIP":
            model = random_models.build_blip(self.make_directory(), load_tokenizer(AttackSettings().masked_lm))
        else:
            model = random_models.build_clip(name)
        model.name = name
        infer_image_batch_size(model.to(DEVICE))  # Its first call measures activations, which must not be timed.
        return warm_up(model)

    def time_generation(self, attack: Attack, image_count: int) -> tuple[float, ShardSet]:
        """Attack the first `image_count` of `pairs`, and return the seconds and the shards."""
        return time_call(write_shards, attack, self.pairs.take_first(image_count), self.make_directory(), SHARD_SIZE)

    def write_noise_shards(self, model: RetrievalModel, image_count: int) -> ShardSet:
        """Write the first `image_count` of `pairs` with the `noise` attack, at the resolution of `model`."""
        return self.time_generation(Attack(model, "noise"), image_count)[1]
