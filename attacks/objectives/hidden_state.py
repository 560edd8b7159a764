"""CFSA's objective: minus the similarity between the adversarial and the clean hidden states."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.base import Encoded, FusionModel, RetrievalModel, pad_to_length
from ...models.batching import CachedTextEncoder, infer_text_batch_size
from ..state import AttackState, ImageBatch, average_per_image
from ..text.search import TextObjective, chunk_objective


def compute_layer_similarity(
    layers: Sequence[Tensor], clean: Sequence[Tensor], mask: Tensor | None = None, clean_mask: Tensor | None = None
) -> Tensor:
    """Return the cosine of `layers` and `clean`, each (n, length, width), averaged over layers and unmasked tokens.

    The mean has the same minimum as the paper's sum, and its weight relative to other terms is independent of depth.
    If a substitution changed the token count, the sequences are not aligned, and only the first token is compared.
    """
    cosines = [
        F.cosine_similarity(layer.float(), pad_to_length(clean_layer, layer.shape[1]).float(), dim=-1)
        for layer, clean_layer in zip(layers, clean, strict=True)
    ]
    if mask is None or clean_mask is None:
        return torch.stack([cosine.mean(1) for cosine in cosines]).mean(0)
    is_aligned = mask.sum(1, keepdim=True) == clean_mask.sum(1, keepdim=True)
    token_mask = torch.where(is_aligned, mask, torch.arange(mask.shape[1], device=mask.device) == 0)
    return (torch.stack(cosines).mean(0) * token_mask).sum(1) / token_mask.sum(1)


class HiddenStateObjective(Protocol):
    """Minus `compute_layer_similarity`, for a subset of a state's images and for their captions."""

    def build_image_objective(self) -> Callable[[Tensor], tuple[Tensor, Encoded]]:
        """Return a function from pixels to the objective with the current captions, and the surrogate's encoding."""
        ...

    def build_text_objective(self) -> TextObjective:
        """Return the objective of candidate captions with the current images."""
        ...


class FusionStateObjective:
    """Eq. 6, on the cross-attention layers of `model`, which is the surrogate or a second surrogate."""

    def __init__(
        self, state: AttackState, image_indices: list[int], caption_indices: list[int], model: FusionModel
    ) -> None:
        self.state, self.image_indices, self.caption_indices, self.model = state, image_indices, caption_indices, model
        self._is_surrogate = model is state.model
        self._encode_texts = state.encode_texts if self._is_surrogate else CachedTextEncoder(model)
        self._subset_index = {caption_index: index for index, caption_index in enumerate(caption_indices)}
        self._caption_to_image = torch.tensor(
            [image_indices.index(state.pairs.caption_to_image[index]) for index in caption_indices], device=model.device
        )
        self._clean_text = self._encode_texts([state.pairs.captions[index] for index in caption_indices])
        self._clean_layers = model.fuse(
            self._encode_images(state.clean), self._clean_text, self._caption_to_image
        ).layers

    def _encode_images(self, images: ImageBatch) -> Encoded:
        if self._is_surrogate:
            return images.encode()[self.image_indices]
        return self.model.encode_images(images.pixels[self.image_indices])

    def _compute_objective(self, image: Encoded, text: Encoded, subset_indices: list[int] | slice) -> Tensor:
        layers = self.model.fuse(image, text, self._caption_to_image[subset_indices]).layers
        clean_layers = [layer[subset_indices] for layer in self._clean_layers]
        return -compute_layer_similarity(layers, clean_layers, text.mask, self._clean_text[subset_indices].mask)

    def build_image_objective(self) -> Callable[[Tensor], tuple[Tensor, Encoded]]:
        """Return a function from pixels to Eq. 6 averaged over each image's captions, and the surrogate's encoding."""
        text = self._encode_texts([self.state.captions[index] for index in self.caption_indices])

        def objective(pixels: Tensor) -> tuple[Tensor, Encoded]:
            image = self.model.encode_images(pixels)
            caption_values = self._compute_objective(image, text, slice(None))
            values = average_per_image(caption_values, self._caption_to_image, len(self.image_indices))
            return values, image if self._is_surrogate else self.state.model.encode_images(pixels)

        return objective

    def build_text_objective(self) -> TextObjective:
        """Return Eq. 6 for candidate captions, fused with the current images."""
        image = self._encode_images(self.state.current)

        def objective(texts: list[str], caption_indices: list[int]) -> Tensor:
            subset_indices = [self._subset_index[index] for index in caption_indices]
            return self._compute_objective(image, self._encode_texts(texts), subset_indices)

        return chunk_objective(objective, infer_text_batch_size(self.model))


@torch.no_grad()
def has_hidden_states(model: RetrievalModel) -> bool:
    """Run both encoders of `model` on a dummy input, and return whether both return hidden states."""
    pixels = torch.zeros(1, 3, *model.preprocess.size)
    return bool(model.encode_texts(["a"], layers=True).layers and model.encode_images(pixels, layers=True).layers)


def _compute_encoder_objective(adversarial: Encoded, clean: Encoded) -> Tensor:
    if not adversarial.layers:  # A custom encoder need not return hidden states.
        return -(adversarial.embedding * clean.embedding).sum(-1)
    return -compute_layer_similarity(adversarial.layers, clean.layers, adversarial.mask, clean.mask)


class EncoderStateObjective:
    """Our extension of Eq. 6 to a dual encoder: the same objective on the layers of each unimodal encoder."""

    def __init__(self, state: AttackState, image_indices: list[int], caption_indices: list[int]) -> None:
        self.state, self.image_indices, self.caption_indices = state, image_indices, caption_indices

    def build_image_objective(self) -> Callable[[Tensor], tuple[Tensor, Encoded]]:
        """Return a function from pixels to the objective on the image encoder's layers, and their encoding."""
        model = self.state.model
        clean_image = model.encode_images(self.state.clean.pixels[self.image_indices], layers=True)

        def objective(pixels: Tensor) -> tuple[Tensor, Encoded]:
            image = model.encode_images(pixels, layers=True)
            return _compute_encoder_objective(image, clean_image), image

        return objective

    def build_text_objective(self) -> TextObjective:
        """Return the objective of candidate captions on the text encoder's layers."""
        model, captions = self.state.model, self.state.pairs.captions
        subset_index = {caption_index: index for index, caption_index in enumerate(self.caption_indices)}
        clean_text = model.encode_texts([captions[index] for index in self.caption_indices], layers=True)

        def objective(texts: list[str], caption_indices: list[int]) -> Tensor:
            subset_indices = [subset_index[index] for index in caption_indices]
            return _compute_encoder_objective(model.encode_texts(texts, layers=True), clean_text[subset_indices])

        return chunk_objective(objective, infer_text_batch_size(model))
