"""JPEG compression and resizing, applied to images before scoring."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from .retrieval_set import RetrievalSet


@dataclass(frozen=True)
class ImageCorruption:
    """A `transform` that a deployed system may apply before the model. `label` names it in results and cache keys."""

    label: str
    transform: Callable[[Image.Image], Image.Image]
    approximate: Callable[[Tensor], Tensor] = lambda pixels: pixels
    """A differentiable approximation of `transform` on (n, 3, height, width) pixels, which gives its gradient."""

    @classmethod
    def from_jpeg_quality(cls, quality: int) -> Self:
        """Return JPEG compression at `quality`, from 1 to 100."""

        def compress_image(image: Image.Image) -> Image.Image:
            image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
            return Image.open(buffer)

        return cls(f"JPEG {quality}", compress_image)

    @classmethod
    def from_resize_scale(cls, scale: float) -> Self:
        """Return resizing by the factor `scale` and back to the original size."""

        def scale_size(size: Sequence[int]) -> list[int]:
            return [max(1, round(scale * length)) for length in size]

        def resize_image(image: Image.Image) -> Image.Image:
            return image.resize(scale_size(image.size)).resize(image.size)

        def resize_pixels(pixels: Tensor) -> Tensor:
            resize = partial(interpolate, mode="bicubic", antialias=True)
            return resize(resize(pixels, scale_size(pixels.shape[2:])), pixels.shape[2:])

        return cls(f"resized by {scale:g}", resize_image, resize_pixels)

    def _transform_tensor(self, image: Tensor) -> Tensor:
        return pil_to_tensor(self.transform(to_pil_image(image)))

    def apply_differentiably(self, pixels: Tensor) -> Tensor:
        """Return `transform` of the batch `pixels` in [0, 1], rounded to 8 bits, with the gradient of `approximate`."""
        images = (255 * pixels.detach()).round().to("cpu", torch.uint8)
        exact, approximation = torch.stack(list(map(self._transform_tensor, images))), self.approximate(pixels)
        return exact.to(pixels.device) / 255 + (approximation - approximation.detach())

    def __call__(self, retrieval_set: RetrievalSet) -> RetrievalSet:
        """Return a copy of `retrieval_set` that applies `transform` to each image on loading."""
        return retrieval_set.map_images(self.label, lambda image, _: self._transform_tensor(image))


def build_corruptions(jpeg_qualities: Iterable[int], resize_scales: Iterable[float]) -> list[ImageCorruption]:
    """Return one corruption for each of `jpeg_qualities`, then one for each of `resize_scales`."""
    return [
        *map(ImageCorruption.from_jpeg_quality, jpeg_qualities),
        *map(ImageCorruption.from_resize_scale, resize_scales),
    ]
