"""The embedded data set: synthetic scenes of four colored shapes, with five captions per scene."""

import io
import math
import random
import re
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

from PIL import Image, ImageDraw

from ..data.pairs import Pairs
from ..runtime.errors import VlarmorError

IMAGE_SIZE = 64
CELL_SIZE = 16
SPLIT_SIZES = {"test": 200, "val": 200, "train": 6000}

_OBJECTS_PER_SCENE = 4
"""Large enough that a caption with one wrong word still matches its own scene best."""
COLORS = {
    "red": (235, 105, 100),
    "orange": (235, 165, 85),
    "yellow": (230, 225, 100),
    "green": (105, 210, 110),
    "cyan": (105, 220, 225),
    "blue": (115, 140, 240),
    "pink": (230, 135, 220),
    "white": (230, 230, 230),
}
BACKGROUNDS = {"earth": (100, 80, 70), "stone": (85, 85, 85), "moss": (72, 96, 72), "water": (68, 84, 106)}
SYNONYMS = dict(re.findall(r"^(\w+), (\w+)$", Path(__file__).with_name("synonyms.txt").read_text(), re.MULTILINE))
_SYNONYM_RATE = 0.15
_CAPTION_TEMPLATES = (
    "{0}, {1}, {2} and {3} on {background}",
    "{0} with {1}, {2} and {3}",
    "{0} by {1}, {2} by {3}",
    "on {background}, {0}, {1}, {2} and {3}",
    "{0} and {1}, with {2} and {3}",
)


def _make_radial_polygon(vertex_count: int, radii: tuple[float, ...]) -> list[tuple[float, float]]:
    """Return `vertex_count` vertices at equal angles around the origin, cycling through `radii`."""
    angle_step = 2 * math.pi / vertex_count
    return [
        (radius * math.sin(index * angle_step), -radius * math.cos(index * angle_step))
        for index, radius in zip(range(vertex_count), cycle(radii))
    ]


_SHAPE_VERTICES = {
    "circle": _make_radial_polygon(24, (0.8,)),
    "square": [(-0.95, -0.95), (0.95, -0.95), (0.95, 0.95), (-0.95, 0.95)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "star": _make_radial_polygon(8, (1.1, 0.35)),
    "rectangle": [(-1, -0.35), (1, -0.35), (1, 0.35), (-1, 0.35)],
    "pillar": [(-0.35, -1), (0.35, -1), (0.35, 1), (-0.35, 1)],
}


@dataclass(frozen=True)
class _Scene:
    """An image source that is rendered when it is first read."""

    index: int
    background: str
    objects: tuple[tuple[str, str], ...]
    """A (color, shape) pair per object."""

    def __str__(self) -> str:
        return f"scene {self.index}"

    def make_captions(self) -> list[str]:
        """Return one caption per template, each with the objects in a seeded random order and a few synonyms."""
        rng, synonym_rng = random.Random(f"captions {self.index}"), random.Random(f"synonyms {self.index}")
        phrases = [f"{color} {shape}" for color, shape in self.objects]

        def choose_word(match: re.Match[str]) -> str:
            return SYNONYMS.get(match[0], match[0]) if synonym_rng.random() < _SYNONYM_RATE else match[0]

        captions = (
            template.format(*rng.sample(phrases, _OBJECTS_PER_SCENE), background=self.background)
            for template in _CAPTION_TEMPLATES
        )
        return [re.sub(r"\w+", choose_word, caption) for caption in captions]

    def read(self) -> bytes:
        """Return the scene as a PNG."""
        return _render_scene(self)


@cache
def _render_scene(scene: _Scene) -> bytes:
    rng = random.Random(f"picture {scene.index}")

    def jitter_color(color: tuple[int, int, int]) -> tuple[int, ...]:
        return tuple(channel + rng.randint(-8, 8) for channel in color)

    scale, grid_size = 4, IMAGE_SIZE // CELL_SIZE  # Supersampling antialiases the edges.
    image = Image.new("RGB", (IMAGE_SIZE * scale, IMAGE_SIZE * scale), jitter_color(BACKGROUNDS[scene.background]))
    draw = ImageDraw.Draw(image)
    cells = rng.sample(range(grid_size * grid_size), _OBJECTS_PER_SCENE)
    for (color, shape), cell in zip(scene.objects, cells, strict=True):
        x, y = ((grid_index + 0.5) * CELL_SIZE + rng.uniform(-0.7, 0.7) for grid_index in divmod(cell, grid_size))
        radius = rng.uniform(6.2, 7)
        vertices = [((x + dx * radius) * scale, (y + dy * radius) * scale) for dx, dy in _SHAPE_VERTICES[shape]]
        draw.polygon(vertices, jitter_color(COLORS[color]))
    buffer = io.BytesIO()
    image.reduce(scale).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


@cache
def _generate_splits() -> dict[str, list[_Scene]]:
    """Return the scenes by split. No two scenes have the same set of objects, so each caption matches one image."""
    rng = random.Random("scenes")
    object_types = [(color, shape) for color in COLORS for shape in _SHAPE_VERTICES]
    unique_scenes: dict[frozenset[tuple[str, str]], _Scene] = {}
    while len(unique_scenes) < sum(SPLIT_SIZES.values()):
        objects = tuple(rng.sample(object_types, _OBJECTS_PER_SCENE))
        unique_scenes.setdefault(frozenset(objects), _Scene(len(unique_scenes), rng.choice(list(BACKGROUNDS)), objects))
    remaining = iter(unique_scenes.values())
    return {split: [next(remaining) for _ in range(count)] for split, count in SPLIT_SIZES.items()}


def load_scenes(split: str | None) -> Pairs:
    """Return the pairs of `split`, or of all splits if it is None. Raises VlarmorError for an unknown split."""
    if split is not None and split not in SPLIT_SIZES:
        raise VlarmorError(f"scenes: no split {split!r}; available splits: {', '.join(SPLIT_SIZES)}")
    scenes = [
        scene for name, split_scenes in _generate_splits().items() if split in (None, name) for scene in split_scenes
    ]
    items = ((f"scene-{scene.index:05d}.png", scene, scene.make_captions()) for scene in scenes)
    return Pairs.from_items("scenes", items)
