"""Construction of pairs from images and captions in memory."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from ..runtime.errors import VlarmorError, wrap_errors
from ..runtime.settings import ensure_list
from .images import to_oriented_rgb
from .pairs import EmbeddedImage, Pairs
from .shards.sample import encode_png


def _encode_image(image: Tensor | Image.Image) -> bytes:
    if isinstance(image, Image.Image):
        image = pil_to_tensor(to_oriented_rgb(image.copy()))
    if not isinstance(image, Tensor) or image.ndim != 3 or len(image) != 3:
        raise ValueError("is neither a Pillow image nor a tensor of shape (3, height, width)")
    if image.dtype != torch.uint8:
        if not 0 <= image.min() <= image.max() <= 1:
            raise ValueError("has values outside [0, 1]; pass pixels before normalization")
        image = (255 * image.detach().float()).round().to(torch.uint8)
    return encode_png(image.cpu())


def pairs_of(images: Iterable[Tensor | Image.Image], captions: Sequence[str | Sequence[str]]) -> Pairs:
    """Build pairs from `images`, which are Pillow images or (3, height, width) tensors in uint8 or in [0, 1].

    `captions` has one string or list of strings per image. Raises VlarmorError for an invalid image or caption.
    """
    items, images, captions = [], list(images), ensure_list(captions)
    if len(images) != len(captions):
        raise VlarmorError(f"`images` has length {len(images)}, but `captions` has length {len(captions)}")
    for index, (image, image_captions) in enumerate(zip(images, map(ensure_list, captions), strict=True)):
        with wrap_errors(f"image {index}", ValueError, OSError):
            if not image_captions or not all(
                isinstance(caption, str) and caption.strip() for caption in image_captions
            ):
                raise ValueError("requires at least one caption, and each must be a non-empty string")
            content = _encode_image(image)
        # The name seeds the attack's random draws, so it includes a content hash and differs between batches.
        items.append((f"{hashlib.sha256(content).hexdigest()[:16]}-{index}", EmbeddedImage(content), image_captions))
    return Pairs.from_items("memory", items)
