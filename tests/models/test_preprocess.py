import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from vlarmor.models import Preprocess

NO_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}
parametrize_preprocess = pytest.mark.parametrize(
    "preprocess",
    [
        Preprocess((32, 48), **NO_NORMALIZATION),
        Preprocess((32, 32), fit="crop", **NO_NORMALIZATION),
        Preprocess((32, 48), fit="crop", **NO_NORMALIZATION),
        Preprocess((32, 32), fit="crop", short_side=40, like="transformers", **NO_NORMALIZATION),
        Preprocess((32, 32), fit="pad", fill=128, interpolation="bilinear", **NO_NORMALIZATION),
    ],
)


@parametrize_preprocess
def test_canvas_is_idempotent(preprocess, rgb_images):
    canvas = preprocess.canvas(rgb_images)
    assert (canvas.dtype, canvas.shape) == (torch.uint8, (4, 3, *preprocess.size))
    assert torch.equal(preprocess.canvas(map(to_pil_image, canvas)), canvas)
    assert torch.equal(preprocess(canvas / 255), canvas / 255)


@parametrize_preprocess
def test_tensor_and_pillow_inputs_are_resized_and_cropped_equally(preprocess, rgb_images):
    for image in rgb_images:
        difference = preprocess(pil_to_tensor(image)[None] / 255) * 255 - preprocess.canvas([image])
        assert difference.abs().mean() < 0.5


@parametrize_preprocess
def test_canvas_handles_extreme_aspect_ratio_and_single_pixel(preprocess):
    canvas = preprocess.canvas([Image.new("RGB", size, "red") for size in [(20000, 1), (1, 1)]])
    assert canvas.shape == (2, 3, *preprocess.size)
    assert canvas[:, 0].amax((1, 2)).tolist() == [255, 255]
