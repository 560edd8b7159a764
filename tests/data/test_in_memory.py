import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from vlarmor.data import pairs_of
from vlarmor.data.images import open_image
from vlarmor.runtime.errors import VlarmorError

PIXELS = torch.randint(256, (3, 4, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_pairs_of_preserves_pixels_and_assigns_distinct_keys():
    pil_image = Image.fromarray(PIXELS.permute(1, 2, 0).numpy())
    pairs = pairs_of([PIXELS, PIXELS / 255, pil_image, pil_image.convert("RGBA")], ["a", ["b", "c"], "d", ("e",)])
    assert all(torch.equal(pil_to_tensor(open_image(image)), PIXELS) for image in pairs.images)
    assert (pairs.captions, pairs.caption_to_image, len(set(pairs.keys))) == (list("abcde"), [0, 1, 1, 2, 3], 4)


def test_pairs_of_applies_exif_rotation_without_modifying_input():
    pil_image = Image.new("RGB", (5, 4))
    pil_image.getexif().update({256: 500, 257: 400, 274: 6})
    pil_image.info["exif"] = pil_image.getexif().tobytes()
    assert open_image(pairs_of([pil_image], ["a"]).images[0]).size == (4, 5) and pil_image.size == (5, 4)


@pytest.mark.parametrize(
    ("image", "captions", "message"),
    [
        (PIXELS / 128 - 1, ["a"], "image 0: .*before normalization"),
        (PIXELS * torch.nan, ["a"], "outside"),
        (PIXELS[0], ["a"], "shape"),
        (PIXELS, [[]], "at least one caption"),
        (PIXELS, ["a", "b"], "`images` has length 1, but `captions` has length 2"),
    ],
)
def test_pairs_of_rejects_invalid_batch(image, captions, message):
    with pytest.raises(VlarmorError, match=message):
        pairs_of([image], captions)
