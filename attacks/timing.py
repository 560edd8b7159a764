"""Wall-clock time per attack stage."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch


class StageTimer:
    """Accumulates `seconds` per stage label, including the kernels that a stage queued on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: Counter[str] = Counter()

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to `stage`, unless the block raises."""
        start = perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds.update({stage: perf_counter() - start})

    def reassign_seconds(self, snapshot: Counter[str], stage: str) -> Counter[str]:
        """Move the time recorded since `snapshot`, a copy of `seconds`, to `stage`. Return it by original stage."""
        elapsed = self.seconds - snapshot
        self.seconds = snapshot.copy()
        self.seconds.update({stage: elapsed.total()})
        return elapsed
