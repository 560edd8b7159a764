"""The embedded pairs that supply negatives, the gallery of margin attacks, and the semantic subspace."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from ...data.images import open_image
from ...data.pairs import Pairs
from ...data.word_spans import normalize_caption
from ...models.base import RetrievalModel
from ...models.embeddings import Embedder
from ...runtime.distributed import single_process_scope


def load_image_tensor(model: RetrievalModel, pairs: Pairs, index: int) -> Tensor:
    """Return image `index` of `pairs` on the canvas of `model`, as uint8 (3, height, width)."""
    return model.preprocess.canvas([open_image(pairs.images[index])])[0]


def compute_score_scale(images: Tensor, texts: Tensor) -> float:
    """Return the factor that gives the cosines between the embeddings `images` and `texts` unit standard deviation."""
    return 1 / float((images[:256] @ texts[:1024].T).std(correction=0).clamp(min=1e-4))


def _group_indices(keys: Iterable[str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


@dataclass(frozen=True)
class EmbeddedPool:
    """`pairs` with their unit embeddings on the CPU: `images` (images, dim) and `texts` (captions, dim)."""

    pairs: Pairs
    images: Tensor
    texts: Tensor

    @classmethod
    def from_pairs(cls, model: RetrievalModel, model_hash: str, pairs: Pairs) -> Self:
        """Embed `pairs` with `model`, or read the embeddings that are cached under its weight hash `model_hash`."""
        embedder = Embedder(model, model_hash)
        with single_process_scope():
            images = embedder.embed_images(partial(load_image_tensor, model, pairs), len(pairs), pairs.digest)
            return cls(pairs, images, embedder.embed_texts(pairs.captions))

    @cached_property
    def score_scale(self) -> float:
        """The result of `compute_score_scale` for the pool."""
        return compute_score_scale(self.images, self.texts)

    @cached_property
    def name_to_index(self) -> dict[str, int]:
        """The image index of each image name."""
        return {name: index for index, name in enumerate(self.pairs.names)}

    @cached_property
    def _caption_groups(self) -> dict[str, list[int]]:
        return _group_indices(map(normalize_caption, self.pairs.captions))

    @cached_property
    def _image_groups(self) -> dict[str, list[int]]:
        return _group_indices(self.pairs.image_digests)

    def find_equal_captions(self, captions: Iterable[str]) -> list[int]:
        """Return the indices of the pool's captions that equal one of `captions`, ignoring case and punctuation."""
        return [
            index
            for text in dict.fromkeys(map(normalize_caption, captions))
            for index in self._caption_groups.get(text, ())
        ]

    def find_identical_images(self, digest: str) -> list[int]:
        """Return the indices of the pool's images whose encoded bytes have the SHA-256 `digest`."""
        return self._image_groups.get(digest, [])


def compute_semantic_projection(corpus: Tensor) -> Tensor:
    """Return SA-AET's (dim, dim) projection onto the span of the caption embeddings `corpus` (n, dim).

    It excludes the top singular direction, which all captions share.
    """
    # The size of the Gram matrix is independent of n.
    gram_matrix = sum(chunk.T @ chunk for chunk in map(Tensor.double, corpus.split(8192)))
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix)
    basis = eigenvectors[:, eigenvalues > 1e-10 * eigenvalues[-1]][:, :-1]
    return (basis @ basis.T).float()
