"""The outputs of a frozen tower on a data set, computed once and cached."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.images import open_image
from ..data.pairs import Pairs
from ..models.adapters.encoders import ImageTower, TextTower
from ..models.base import Encoded, hash_weights
from ..models.cpu_kernels import use_fast_kernels
from ..models.fingerprints import hash_implementation, hash_tokenization
from ..models.preprocess import Preprocess
from ..runtime.cache import Tensors, get_or_compute_tensors
from ..runtime.distributed import single_process_scope
from ..runtime.files import hash_json
from ..runtime.progress import track_progress

_IMAGE_BATCH_SIZE = 8
_TEXT_BATCH_SIZE = 32


def get_image_features(tower: ImageTower, preprocess: Preprocess, pairs: Pairs, keep_tokens: bool) -> Encoded:
    """Return the outputs of `tower` for all images of `pairs`, in bfloat16 on the CPU, with tokens if `keep_tokens`."""

    def encode_batch(indices: slice) -> Encoded:
        canvas = preprocess.canvas(open_image(image) for image in pairs.images[indices])
        with use_fast_kernels(tower):
            return tower(preprocess(canvas.to(tower.encoder.device) / 255))

    input_key = tower.grid, repr(preprocess), pairs.image_digests
    return _get_or_encode(tower, input_key, "images", len(pairs), _IMAGE_BATCH_SIZE, encode_batch, keep_tokens)


def get_text_features(tower: TextTower, pairs: Pairs, keep_tokens: bool) -> Encoded:
    """Return the outputs of `tower` for all captions of `pairs`, in the format of `get_image_features`."""

    def encode_batch(indices: slice) -> Encoded:
        return tower(list(pairs.captions[indices]))

    input_key, caption_count = hash_tokenization(tower, tower, pairs.captions), len(pairs.captions)
    return _get_or_encode(tower, input_key, "captions", caption_count, _TEXT_BATCH_SIZE, encode_batch, keep_tokens)


def _convert_for_storage(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.bfloat16) if tensor.is_floating_point() else tensor.cpu()


@torch.no_grad()
def _get_or_encode(
    tower: ImageTower | TextTower,
    input_key: object,
    label: str,
    item_count: int,
    batch_size: int,
    encode_batch: Callable[[slice], Encoded],
    keep_tokens: bool,
) -> Encoded:
    """Return the cached outputs of `encode_batch`. `input_key` identifies the inputs that it passes to `tower`.

    Tokens take most of the space and only fusion layers read them, so they are stored only with `keep_tokens`.
    """

    def compute_features() -> Tensors:
        batches = []
        with track_progress(f"Running the frozen tower on {label}", item_count) as advance:
            for start in range(0, item_count, batch_size):
                batch = encode_batch(slice(start, start + batch_size))
                batch = batch if keep_tokens else Encoded(batch.embedding)
                batches.append(batch.map(_convert_for_storage))
                advance(len(batch))
        return {name: value for name, value in vars(Encoded.cat(batches)).items() if isinstance(value, Tensor)}

    implementation_digest = hash_implementation(tower)
    with single_process_scope():
        key = implementation_digest and hash_json(implementation_digest, hash_weights(tower), input_key, keep_tokens)
        features = get_or_compute_tensors("features", key, compute_features)
    return Encoded(features["embedding"], features.get("tokens"), features.get("mask"))
