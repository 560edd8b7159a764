"""Resizing and normalizing images for a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_MAX_ASPECT_RATIO = 64


@cache
@torch.inference_mode(False)
def _get_channel_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `values` as (channels, 1, 1). Cached, because a copy to `device` in every pass would block the host."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)


@dataclass(frozen=True)
class Preprocess:
    """A model's resizing and normalization parameters."""

    size: tuple[int, int]
    """Height and width of the canvas: the 8-bit image on which a perturbation is made and measured."""
    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    fit: Literal["squash", "crop", "pad"] = "squash"
    """Stretch to the canvas, cover it and crop the center, or fit inside it."""
    short_side: int | None = None
    """For `crop`: the short side before cropping, if it differs from the canvas size."""
    fill: int = 0
    """For `pad`: the gray level of the border, 0 to 255."""
    like: Literal["pillow", "transformers"] = "pillow"
    """The library to reproduce exactly. transformers resizes a uint8 tensor, and rounds a crop's offset down."""

    def canvas(self, photos: Iterable[Image.Image]) -> Tensor:
        """Return RGB `photos` of any size as uint8 (n, 3, height, width). One of the canvas size is not resampled."""
        if self.like == "transformers":
            return torch.stack([self._fit_image(vision.pil_to_tensor(image), self.fill) for image in photos])
        return torch.stack([vision.pil_to_tensor(self._fit_image(image, self.fill)) for image in photos])

    def __call__(self, pixels: Tensor) -> Tensor:
        """Resize and normalize `pixels` (n, 3, height, width) in [0, 1], of any size. Differentiable."""
        mean, std = (_get_channel_tensor(tuple(values), pixels.device) for values in (self.mean, self.std))
        return (self.fit_to_canvas(pixels) - mean) / std

    def fit_to_canvas(self, pixels: Tensor) -> Tensor:
        """Resize `pixels` (n, 3, height, width) in [0, 1] to the canvas size. Differentiable."""
        return pixels if tuple(pixels.shape[-2:]) == self.size else self._fit_image(pixels, self.fill / 255).clamp(0, 1)

    def _fit_image(self, image: Any, fill: float) -> Any:
        """Resize a Pillow image or a tensor, then crop it or pad it with `fill` to the canvas size."""
        height, width = vision.get_size(image)
        if (height, width) == self.size:
            return image
        if self.fit == "crop" and max(height, width) > (max_side := _MAX_ASPECT_RATIO * min(height, width)):
            # Upscaling an image with an extreme aspect ratio before the center crop could allocate gigabytes.
            height, width = min(height, max_side), min(width, max_side)
            image = vision.center_crop(image, [height, width])
        height, width = self._compute_resized_shape(height, width)
        image = vision.resize(image, [height, width], InterpolationMode(self.interpolation))
        excess = height - self.size[0], width - self.size[1]
        if self.fit == "pad":
            pad_y, pad_x = -excess[0], -excess[1]
            return vision.pad(image, [pad_x // 2, pad_y // 2, (pad_x + 1) // 2, (pad_y + 1) // 2], fill)
        top, left = (side // 2 if self.like == "transformers" else round(side / 2) for side in excess)
        return vision.crop(image, top, left, *self.size)

    def _compute_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        if self.fit == "squash":
            return self.size
        if self.fit == "crop" and (self.short_side or self.size[0] == self.size[1]):
            # Every library rounds the long side down here, whereas open_clip rounds to nearest in the remaining cases.
            side, min_side = self.short_side or self.size[0], min(height, width)
            return side * height // min_side, side * width // min_side
        ratio = (min if self.fit == "crop" else max)(height / self.size[0], width / self.size[1])
        return max(1, round(height / ratio)), max(1, round(width / ratio))
