import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="session")
def image_files(tmp_path_factory):
    """Wide, tall and very small JPEG files. Their odd margins expose the rounding of a crop's offset."""
    directory, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index, size in enumerate([(131, 75), (70, 104), (23, 17), (141, 64)]):
        coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), dtype=np.uint8)).resize(size)
        noise = rng.integers(-30, 30, (size[1], size[0], 3))
        Image.fromarray((np.asarray(coarse) + noise).clip(0, 255).astype(np.uint8)).save(directory / f"{index}.jpg")
    return sorted(directory.iterdir())


@pytest.fixture
def rgb_images(image_files):
    return [Image.open(file).convert("RGB") for file in image_files]


@pytest.fixture
def edit_tensors():
    """A function that rewrites the safetensors file `path` with `edit(tensors)`."""

    def rewrite_file(path, edit):
        save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})

    return rewrite_file
