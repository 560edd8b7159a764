"""A model that retrieves scenes by color histogram, and so needs no training."""

import re

import torch
from torch import nn

from vlarmor.demo.dataset import BACKGROUNDS, COLORS, IMAGE_SIZE, SYNONYMS
from vlarmor.models import Encoded, Preprocess, RetrievalModel

PALETTE = COLORS | BACKGROUNDS


class ColourCounter(RetrievalModel):
    """Embeds an image as its soft pixel count per palette color, and a caption as the colors that it names."""

    def __init__(self):
        super().__init__(Preprocess((IMAGE_SIZE, IMAGE_SIZE), (0, 0, 0), (1, 1, 1)))
        self.palette = nn.Parameter(torch.tensor(list(PALETTE.values())) / 255)
        self.words = nn.Parameter(torch.eye(len(PALETTE)))

    def embed_images(self, pixels, layers):
        distances = (pixels.flatten(2).mT[:, :, None] - self.palette).square().sum(-1)
        areas = (-distances / 0.004).exp().sum(1)
        return Encoded((areas / 20).tanh() + 0.01, layers=(areas[:, None],) if layers else ())

    def embed_texts(self, captions, layers):
        word_sets = [set(re.findall(r"\w+", caption)) for caption in captions]
        word_indicators = [[float(bool({name, SYNONYMS.get(name)} & words)) for name in PALETTE] for words in word_sets]
        return Encoded(self.words.new_tensor(word_indicators) @ self.words + 0.01)


def build_color_histogram_model():
    """Return a ColourCounter. This is the factory that `python:` specs name."""
    return ColourCounter()
