"""Embeddings of many images or captions, computed across ranks and cached by content."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from ..runtime.cache import Tensors, get_or_compute_tensors
from ..runtime.devices import set_fp32_precision
from ..runtime.distributed import map_across_ranks, run_on_main_process
from ..runtime.errors import VlarmorError
from ..runtime.files import hash_json
from ..runtime.prefetch import prefetch_map
from ..runtime.progress import track_progress
from ..runtime.seeds import make_generator
from .base import Encoded, FusionModel, RetrievalModel, hash_conventions
from .batching import encode_captions, infer_image_batch_size
from .fingerprints import hash_implementation, hash_inputs


def encode_image_batches(
    model: RetrievalModel, load_image: Callable[[int], Tensor], indices: Sequence[int]
) -> Iterator[Encoded]:
    """Yield the encoded images at `indices` in batches, while `load_image` prefetches the next batch."""
    batch_size = infer_image_batch_size(model)
    images = prefetch_map(load_image, indices, batch_size)
    while batch := list(islice(images, batch_size)):
        with torch.no_grad():
            encoded = model.encode_images(torch.stack(batch))
        yield encoded


def check_finite(model: RetrievalModel, values: Tensor) -> Tensor:
    """Return `values`, or raise a VlarmorError that names `model` if any of them is NaN or infinite."""
    if not values.isfinite().all():
        raise VlarmorError(f"{model.name}: its outputs are not finite")
    return values


@torch.no_grad()
def compute_probe_outputs(model: RetrievalModel) -> Tensor:
    """Return, as one CPU vector, the first 4 embedding values and any re-ranking score of a fixed image and caption."""
    image = model.encode_images(torch.rand(1, 3, *model.preprocess.size, generator=make_generator("probe")))
    text = model.encode_texts(["A Dog's red-and-white ball, 2 circles!"])
    outputs = [image.embedding[0, :4], text.embedding[0, :4]]
    if isinstance(model, FusionModel):
        score = model.compute_rerank_scores(image, text, torch.zeros(1, dtype=torch.long, device=model.device))
        outputs.append(score)
    return torch.cat(outputs).cpu()


class Embedder:
    """Computes and caches the unit embeddings of `model`, whose weights have the digest `sha256`, as CPU tensors."""

    def __init__(self, model: RetrievalModel, sha256: str, cached: bool = True) -> None:
        """If `cached` is false, or if `model` runs a user's code, results are kept only in this object's memory."""
        self.model, self._sha256 = model, sha256
        self._memory: dict[str, Tensors] = {}
        self._model_key: str | None = None
        self._is_model_key_resolved = not cached

    def _compute_model_key(self) -> str | None:
        if (implementation := hash_implementation(self.model)) is None:
            return None
        # The outputs reveal an attribute or a library class that was changed at run time.
        with set_fp32_precision("fp32"):
            outputs = [f"{value:.4f}" for value in compute_probe_outputs(self.model).tolist()]
        return hash_json(self._sha256, implementation, hash_conventions(self.model), outputs)

    def _resolve_model_key(self) -> str | None:
        """Return the model's disk cache key, or None if it is not cached. The first call enters a collective."""
        if not self._is_model_key_resolved:
            self._model_key = run_on_main_process(self._compute_model_key)
            self._is_model_key_resolved = True
        return self._model_key

    def get_or_compute(
        self, category: str, inputs: object, captions: Sequence[str], compute: Callable[[], Tensors]
    ) -> Tensors:
        """Return the cached result of `compute`, which must depend only on the model, `inputs` and `captions`.

        `inputs` is a JSON value. Every rank must call this, except inside `single_process_scope`.
        """
        key = hash_json(category, inputs, list(captions))
        if (model_key := self._resolve_model_key()) is not None:
            tokenization = run_on_main_process(lambda: hash_inputs(self.model, captions))
            return get_or_compute_tensors(category, hash_json(key, model_key, tokenization), compute)
        if key not in self._memory:
            self._memory[key] = compute()
        return self._memory[key]

    def embed_images(self, load_image: Callable[[int], Tensor], count: int, digest: str) -> Tensor:
        """Return the (count, d) embeddings of `load_image(0)` to `load_image(count - 1)`. Every rank must call this.

        `digest` identifies the content of all the images.
        """

        def embed_range(indices: range) -> Iterator[Tensor]:
            with track_progress("Embedding images", len(indices)) as advance:
                for encoded in encode_image_batches(self.model, load_image, indices):
                    yield encoded.embedding.cpu()
                    advance(len(encoded))

        return self._get_embeddings(digest, (), count, embed_range)

    def embed_texts(self, captions: Sequence[str]) -> Tensor:
        """Return the (len(captions), d) embeddings of `captions`. Every rank must call this."""

        def embed_range(indices: range) -> Iterator[Tensor]:
            if local_captions := captions[indices.start : indices.stop]:
                with track_progress("Embedding captions", len(local_captions)) as advance:
                    encoded = encode_captions(
                        self.model, local_captions, lambda text: Encoded(text.embedding.cpu()), advance
                    )
                    yield encoded.embedding

        return self._get_embeddings(None, captions, len(captions), embed_range)

    def _get_embeddings(
        self,
        image_digest: str | None,
        captions: Sequence[str],
        count: int,
        embed_range: Callable[[range], Iterator[Tensor]],
    ) -> Tensor:
        def compute() -> Tensors:
            with set_fp32_precision("fp32"):  # Scoring reads this cache too.
                return {"embeddings": check_finite(self.model, torch.cat(map_across_ranks(count, embed_range)))}

        return self.get_or_compute("embeddings", image_digest, captions, compute)["embeddings"]
