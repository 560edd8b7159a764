"""Segmentation of captions into words, which defines the unit of the word budget."""

from functools import lru_cache

import regex

Span = tuple[int, int]

# These scripts put no spaces between words. Counting a character as a word prevents a one-word edit from
# replacing an entire sentence.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ALPHANUMERIC_RUN = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED_SCRIPTS}]]+"
_WORD = regex.compile(
    rf"([{_UNSPACED_SCRIPTS}]\p{{M}}*|{_ALPHANUMERIC_RUN}(?:['’]{_ALPHANUMERIC_RUN})*)", regex.VERSION1
)
_WORD_OR_SYMBOL = regex.compile(rf"{_WORD.pattern}|[\p{{S}}#%]|(?<!\w)-(?=\d)", regex.VERSION1)


_split_words = lru_cache(64)(_WORD.split)
"""A search compares many candidates in a row with one clean caption."""


def find_word_spans(caption: str) -> list[Span]:
    """Return the (start, end) character offsets of each word in `caption`."""
    return [match.span() for match in _WORD.finditer(caption)]


def diff_words(clean: str, adversarial: str) -> list[tuple[int, str, str]] | None:
    """Return (word index, old, new) for each word of `clean` that `adversarial` replaces.

    Return None if the captions differ in any other way.
    """
    before, after = _split_words(clean), _WORD.split(adversarial)
    if before[::2] != after[::2]:
        return None
    return [(i, old, new) for i, (old, new) in enumerate(zip(before[1::2], after[1::2], strict=True)) if old != new]


def normalize_caption(caption: str) -> str:
    """Return the case-folded words and symbols of `caption`, for comparisons that ignore case and punctuation."""
    return " ".join(match[0] for match in _WORD_OR_SYMBOL.finditer(caption.casefold())) or caption
