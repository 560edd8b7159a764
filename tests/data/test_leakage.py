import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from vlarmor.data.images import ImageFile
from vlarmor.data.leakage import refuse_overlap
from vlarmor.data.pairs import EmbeddedImage, Pairs
from vlarmor.runtime.errors import VlarmorError


def make_photo(seed):
    colors = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(colors).resize((300, 200), Image.Resampling.BICUBIC)


def make_drawing(shape, color):
    image = Image.new("RGB", (64, 64), "gainsboro")
    draw = ImageDraw.Draw(image)
    draw.rectangle((2, 2, 13, 13), "black")
    draw.ellipse((50, 18, 61, 29), "blue")
    getattr(draw, shape)((18, 34, 29, 45), color)
    return image


def make_pairs(images, image_format="PNG"):
    items = []
    for name, image in images.items():
        file = io.BytesIO()
        image.save(file, image_format)
        items.append((name, EmbeddedImage(file.getvalue()), ["An image"]))
    return Pairs.from_items("images", items)


def test_refuse_overlap_detects_resized_and_recompressed_duplicate():
    train = make_pairs({f"{seed}.png": make_photo(seed) for seed in range(10)})
    test = make_pairs({"new.jpg": make_photo(20), "copy.jpg": make_photo(7).resize((224, 224))}, "JPEG")
    with pytest.raises(VlarmorError, match=r"(?s)1 of the 2 test images.*copy\.jpg = 7\.png \(same content\)$"):
        refuse_overlap(train, test)


def test_refuse_overlap_detects_crop_by_file_name():
    train, test = (
        make_pairs({"x/a.png": make_photo(1)}),
        make_pairs({"y/a.png": make_photo(1).crop((20, 10, 290, 190))}),
    )
    with pytest.raises(VlarmorError, match=r"y/a\.png = x/a\.png \(same name\)"):
        refuse_overlap(train, test)


def test_refuse_overlap_compares_unreadable_images_by_name(tmp_path):
    pairs = Pairs.from_items("missing", [("a.jpg", ImageFile(tmp_path, "a.jpg"), ["An image"])])
    with pytest.raises(VlarmorError, match="same name"):
        refuse_overlap(pairs, pairs)


def test_refuse_overlap_accepts_unrelated_images_with_equal_names(capsys):
    train, test = (
        make_pairs({f"{index}.png": make_photo(first_seed + index) for index in range(5)}) for first_seed in (0, 10)
    )
    refuse_overlap(train, test)
    assert "share 5 file names, but for different images" in capsys.readouterr().err


def test_refuse_overlap_accepts_images_that_differ_in_small_shape_or_color():
    train = make_pairs({"a": make_drawing("ellipse", "red"), "b": Image.new("RGB", (8, 8), (10, 10, 10))})
    test_images = (
        make_drawing("rectangle", "red"),
        make_drawing("ellipse", "orangered"),
        Image.new("RGB", (8, 8), (12, 10, 10)),
    )
    refuse_overlap(train, make_pairs(dict(zip("cde", test_images, strict=True))))
