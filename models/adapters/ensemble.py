"""Several surrogates attacked as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..base import Encoded, RetrievalModel


class Ensemble(RetrievalModel):
    """Concatenates the unit embeddings of `members`, so that its cosine is the mean of their cosines.

    The canvas and the hidden states are the first member's. Each other member resizes the canvas itself.
    """

    def __init__(self, members: Sequence[RetrievalModel]) -> None:
        super().__init__(members[0].preprocess)
        self.members = tuple(members)
        self._registered = nn.ModuleList(members)

    def _preprocess_pixels(self, pixels: Tensor) -> Tensor:
        return pixels

    def embed_images(self, pixels: Tensor, layers: bool) -> Encoded:
        """Encode `pixels` in [0, 1] with every member."""
        return _concatenate_embeddings(
            [member.encode_images(pixels, layers and member is self.members[0]) for member in self.members]
        )

    def embed_texts(self, captions: list[str], layers: bool) -> Encoded:
        """Encode `captions` with every member."""
        return _concatenate_embeddings(
            [member.encode_texts(captions, layers and member is self.members[0]) for member in self.members]
        )

    def conventions(self) -> list[object]:
        """Return the conventions of every member."""
        return [member.conventions() for member in self.members]

    @property
    def is_hardened(self) -> bool:
        """Whether any member is hardened."""
        return any(member.is_hardened for member in self.members)


def _concatenate_embeddings(outputs: Sequence[Encoded]) -> Encoded:
    return Encoded(
        torch.cat([output.embedding for output in outputs], 1), mask=outputs[0].mask, layers=outputs[0].layers
    )
