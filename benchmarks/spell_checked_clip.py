"""A baseline defence against typos, for `--model python:benchmarks/spell_checked_clip.py:build_model`."""

import re
from functools import cache

from spellchecker import SpellChecker
from torch import Tensor

from vlarmor.models import Encoded, RetrievalModel, load_model

SPELL_CHECKER = SpellChecker(distance=1)


@cache
def correct_word(word: str) -> str:
    """Return the most frequent English word within one edit of `word`, or `word` if it is known or there is none."""
    # Sorting makes ties deterministic.
    return max(sorted(SPELL_CHECKER.candidates(word) or [word]), key=SPELL_CHECKER.__getitem__)


class SpellCheckedModel(RetrievalModel):
    """`model`, with the spelling of every caption corrected first."""

    def __init__(self, model: RetrievalModel) -> None:
        super().__init__(model.preprocess)
        self.model = model

    def embed_images(self, pixels: Tensor, layers: bool) -> Encoded:
        """Return the image encoding of `model`."""
        return self.model.embed_images(pixels, layers)

    def embed_texts(self, captions: list[str], layers: bool) -> Encoded:
        """Return the text encoding of `model` for the corrected `captions`."""
        corrected = [re.sub(r"[a-z]{2,}", lambda match: correct_word(match[0]), text.lower()) for text in captions]
        return self.model.embed_texts(corrected, layers)


def build_model() -> RetrievalModel:
    """Return LAION's CLIP ViT-B/32 behind the spell checker."""
    return SpellCheckedModel(load_model("laion-vit-b32"))
