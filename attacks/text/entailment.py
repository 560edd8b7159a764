"""The constraint that keeps an adversarial caption true of its image."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from ...models.adapters.hf_base import load_pretrained_strict
from ...models.batching import infer_text_batch_size
from ...models.cpu_kernels import use_fast_kernels
from ...models.downloads import load_tokenizer
from ...runtime.errors import VlarmorError


class EntailmentConstraint:
    """Accepts a caption that the clean caption entails with probability `threshold` or more, by the NLI model `name`.

    A caption that a true caption entails is also true. Raises VlarmorError if the model has no `entailment` label.
    """

    def __init__(self, name: str, threshold: float, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer, self.threshold = load_tokenizer(name), threshold
        self.model = load_pretrained_strict(AutoModelForSequenceClassification, name).to(device, dtype)
        self.model.eval().requires_grad_(False)
        labels = {label.lower(): index for index, label in self.model.config.id2label.items()}
        if "entailment" not in labels:
            raise VlarmorError(f"attack.meaning.judge: {name} has the labels {', '.join(labels)}, and no `entailment`")
        self._label_index, self._batch_size = labels["entailment"], infer_text_batch_size(self.model)

    @torch.no_grad()
    def compute_probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return, for each (clean, adversarial) of `pairs`, the probability that the first entails the second."""
        order, probabilities = sorted(range(len(pairs)), key=lambda index: len(pairs[index][0])), {}
        for start in range(0, len(order), self._batch_size):
            indices = order[start : start + self._batch_size]
            clean, adversarial = zip(*(pairs[index] for index in indices), strict=True)
            batch = self.tokenizer(list(clean), list(adversarial), padding=True, truncation=True, return_tensors="pt")
            with use_fast_kernels(self.model):
                logits = self.model(**batch.to(self.model.device)).logits
            probabilities.update(zip(indices, logits.float().softmax(-1)[:, self._label_index].tolist(), strict=True))
        return [probabilities[index] for index in range(len(pairs))]

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        return [probability >= self.threshold for probability in self.compute_probabilities(pairs)]
