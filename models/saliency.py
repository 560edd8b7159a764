"""Gradient-based word importance, for any text encoder that has an nn.Embedding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..data.word_spans import Span
from ..runtime.errors import VlarmorError
from .base import RetrievalModel
from .batching import infer_text_batch_size
from .introspection import find_first_call


def _list_embedding_tables(model: nn.Module) -> list[nn.Embedding]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]


def _is_token_lookup(ids: Tensor) -> bool:
    """The token embedding is the first nn.Embedding whose input has the shape (captions, length)."""
    return ids.ndim == 2


@contextmanager
def _intercept_token_lookup(model: RetrievalModel, transform: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Replace the output of the token embedding by `transform(ids, vectors)`. Raises VlarmorError if none is called."""
    was_called = False

    def replace_output(_table: nn.Module, inputs: Any, vectors: Tensor) -> Tensor:
        nonlocal was_called
        if was_called or not _is_token_lookup(inputs[0]):
            return vectors
        was_called = True
        return transform(inputs[0], vectors)

    with ExitStack() as hooks:
        for table in _list_embedding_tables(model):
            hooks.enter_context(table.register_forward_hook(replace_output))
        yield
    if not was_called:
        raise VlarmorError(
            f"{model.name}: has no token embedding (nn.Embedding) to differentiate; set attack.ranking=deletion"
        )


def get_token_ids(model: nn.Module, encode: Callable[[list[str]], object], texts: Sequence[str]) -> list[list[int]]:
    """Run `encode` on `texts` until it reaches the embedding table of `model`, and return the padded token ids."""
    call = find_first_call(_list_embedding_tables(model), lambda: encode(list(texts)), _is_token_lookup)
    assert call is not None, "the text tower has no nn.Embedding"
    return call[1].tolist()


def _count_common_prefix(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def compute_word_saliency(
    model: RetrievalModel, captions: Sequence[str], directions: Tensor, words: Sequence[Sequence[Span]]
) -> list[list[float]]:
    """Return, per caption and span in `words`, the sum of the gradient norms at the word's token embeddings.

    The gradient is that of the dot product of the caption's embedding and its row of `directions` (n, d). A word beyond
    the model's token limit gets 0.
    """
    batch_size = infer_text_batch_size(model)
    batches = (slice(start, start + batch_size) for start in range(0, len(captions), batch_size))
    return [
        scores
        for batch in batches
        for scores in _compute_batch_saliency(model, captions[batch], directions[batch], words[batch])
    ]


@torch.enable_grad()
def _compute_batch_saliency(
    model: RetrievalModel, captions: Sequence[str], directions: Tensor, words: Sequence[Sequence[Span]]
) -> list[list[float]]:
    ids_and_vectors: list[Tensor] = []

    def track_gradient(ids: Tensor, vectors: Tensor) -> Tensor:
        ids_and_vectors.extend([ids, vectors.detach().requires_grad_()])
        return ids_and_vectors[1].clone()  # An encoder may add position embeddings in place.

    with _intercept_token_lookup(model, track_gradient):
        score = (model.encode_texts(captions).embedding * directions).sum()
    norms = torch.autograd.grad(score, ids_and_vectors[1])[0].float().norm(dim=-1).tolist()
    saliency = []
    for caption, spans, ids, token_norms in zip(captions, words, ids_and_vectors[0].tolist(), norms, strict=True):
        # A word's tokens are those by which it extends the common prefix of the caption and its truncation.
        # For the last word that would include the padding, which starts where an appended word would.
        texts = [f"{caption} a", *(caption[:offset].rstrip() for span in spans for offset in span)]
        token_count, *boundaries = (
            _count_common_prefix(ids, prefix_ids) for prefix_ids in get_token_ids(model, model.encode_texts, texts)
        )
        saliency.append(
            [
                sum(token_norms[start : min(stop, token_count)])
                for start, stop in zip(boundaries[::2], boundaries[1::2], strict=True)
            ]
        )
    return saliency
