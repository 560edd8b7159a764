"""Integrity check that decodes every image once, before the pairs are used."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..runtime.errors import VlarmorError
from ..runtime.prefetch import prefetch_map
from ..runtime.progress import track_progress
from .image_hashes import hash_image
from .images import open_image
from .pairs import ImageSource, Pairs, SkippedRecord

_THUMBNAIL_SIZE = 8


class ImageSummary(NamedTuple):
    """The hashes and the thumbnail of an image that decoded successfully."""

    digest: bytes
    """The SHA-256 of the encoded image."""
    thumbnail: bytes
    """8 x 8 RGB pixels."""
    perceptual_hash: str


_summary_cache: dict[bytes, ImageSummary] = {}
"""Keyed by digest, so that the leakage check does not decode the images again after loading."""


def make_thumbnail(image: Image.Image, size: int) -> np.ndarray:
    """Resize `image` to a uint8 (`size`, `size`, 3) array, which is independent of its size and aspect ratio."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def _summarize_image(source: ImageSource) -> ImageSummary | SkippedRecord:
    try:
        digest = hashlib.sha256(source.read()).digest()
        if digest not in _summary_cache:
            image = open_image(source)
            thumbnail = make_thumbnail(image, _THUMBNAIL_SIZE).tobytes()
            _summary_cache[digest] = ImageSummary(digest, thumbnail, hash_image(image))
    except VlarmorError as error:
        return SkippedRecord(str(source), str(error).removeprefix(f"{source}: "))
    return _summary_cache[digest]


def summarize_images(pairs: Pairs, label: str) -> list[ImageSummary | SkippedRecord]:
    """Return each image's summary, or a SkippedRecord if it is unusable. `label` names the progress bar."""
    summaries = []
    with track_progress(label, len(pairs)) as advance:
        for summary in prefetch_map(_summarize_image, pairs.images):
            summaries.append(summary)
            advance(1)
    return summaries


def hash_images(pairs: Pairs) -> list[str]:
    """Return each image's perceptual hash. Raises VlarmorError for an unreadable image."""
    hashes = []
    for summary in summarize_images(pairs, "Hashing images"):
        if isinstance(summary, SkippedRecord):
            raise VlarmorError(f"{summary.place}: {summary.cause}")
        hashes.append(summary.perceptual_hash)
    return hashes
