"""Candidate substitutes that differ from a word by one character."""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, zip_longest
from string import ascii_lowercase

from spellchecker import SpellChecker

from ...data.word_spans import Span
from .search import find_content_word_spans, replace_span

_WORD_LENGTHS = range(3, 41)
"""A typo can make a shorter word unreadable. A longer run of letters is not a word."""


@cache
def _load_dictionary(language: str) -> frozenset[str]:
    return frozenset(SpellChecker(language=language).word_frequency.dictionary)


class TypoGenerator:
    """A CandidateGenerator that returns up to `count` typos per word, none of which is a word of `language`.

    A typo deletes, transposes, replaces or inserts one letter. The four kinds alternate, in an order that depends on
    `seed`, the word and its caption.
    """

    def __init__(self, language: str, count: int, seed: int) -> None:
        self.count, self._seed, self._dictionary = count, seed, _load_dictionary(language)

    def __call__(self, requests: Sequence[tuple[str, Span]]) -> list[list[str]]:
        """Return the typos for each (caption, word span) of `requests`. A word with a digit has none."""
        return [
            list(islice(self._iter_typos(caption[slice(*span)], caption), self.count)) for caption, span in requests
        ]

    def misspell_words(self, caption: str, word_count: int) -> str:
        """Return `caption` with a typo in each of `word_count` random content words, or in all that have one."""
        spans, typos = find_content_word_spans(caption), list[tuple[Span, str]]()
        for span in random.Random(f"{self._seed} {caption}").sample(spans, len(spans)):
            if len(typos) < word_count and (typo := next(self._iter_typos(caption[slice(*span)], caption), None)):
                typos.append((span, typo))
        for span, typo in sorted(typos, reverse=True):
            caption = replace_span(caption, span, typo)
        return caption

    def _iter_typos(self, word: str, caption: str) -> Iterator[str]:
        if len(word) not in _WORD_LENGTHS or not word.isalpha():
            return
        rng, length = random.Random(f"{self._seed} {word} {caption}"), len(word)
        letters = ascii_lowercase if word.isascii() else "".join(sorted(set(word.lower())))
        letters = letters.upper() if word.isupper() else letters

        def iter_edits(removed_count: int, insertions: Sequence[str]) -> Iterator[str]:
            """Yield, in random order, `word` with `removed_count` letters replaced by each of `insertions`."""
            edit_count = (length + 1 - removed_count) * len(insertions)
            for edit in rng.sample(range(edit_count), min(edit_count, 4 * self.count)):
                start, insertion_index = divmod(edit, len(insertions))
                yield word[:start] + insertions[insertion_index] + word[start + removed_count :]

        transpositions = (
            word[:start] + word[start + 1] + word[start] + word[start + 2 :]
            for start in rng.sample(range(length - 1), length - 1)
        )
        kinds = [iter_edits(1, [""]), transpositions, iter_edits(1, letters), iter_edits(0, letters)]
        rng.shuffle(kinds)
        seen = {word.lower()}
        for typo in filter(None, chain.from_iterable(zip_longest(*kinds))):
            if (key := typo.lower()) not in seen and key not in self._dictionary:
                seen.add(key)
                yield typo
