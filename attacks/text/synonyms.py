"""Candidate substitutes from a lexicon of synonyms, in Solr's format with three extensions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from ...data.word_spans import Span, find_word_spans
from ...runtime.errors import VlarmorError, wrap_errors
from ...runtime.logging import get_logger
from .letter_case import match_letter_case

logger = get_logger(__name__)

BUILT_IN_LEXICONS = {
    "english": Path(__file__).with_name("english_synonyms.txt"),
    "scenes": Path(__file__).parents[2] / "demo" / "synonyms.txt",
}
_MAX_FILE_BYTES = 50_000_000
_MAX_PAIRS_PER_LINE = 10_000
_VERB_PREFIX, _PHRASE_PREFIX = "verb:", "!"
_DETERMINERS = frozenset(["a", "an", "the", "his", "her", "its", "their", "my", "your", "our", "another", "each", "no"])
_VOWEL_SOUND = re.compile(r"(?!uni|us[eu]|eu|one)[aeiou]|hour|honest|honor|heir")

Phrase = list[set[str]]
"""The alternatives for each word of a fixed phrase."""


def get_lexicon_path(name: str) -> Path:
    """Return the file of the built-in lexicon `name`, or else `name` as a path."""
    return BUILT_IN_LEXICONS.get(name) or Path(name).expanduser()


def _iter_line_pairs(line: str) -> Iterator[tuple[str, str]]:
    """Yield each (word, synonym) of the lexicon entry `line`. Raises ValueError if it is malformed."""
    sides = [
        [[form.strip() for form in term.split("/")] for term in side.split(",") if term.strip()]
        for side in line.split("=>")
    ]
    if len(sides) > 2 or not all(sides) or sum(map(len, sides)) < 2:
        raise ValueError("expected `word, synonym, ...` or `word => synonym, ...`")
    if len(sides[0]) * len(sides[-1]) > _MAX_PAIRS_PER_LINE:
        raise ValueError(f"the entry has more than {_MAX_PAIRS_PER_LINE:,} pairs of words")
    if len({len(forms) for side in sides for forms in side}) > 1:
        raise ValueError("every word needs the same number of inflected forms, separated by `/`")
    for word_forms, synonym_forms in product(sides[0], sides[-1]):
        yield from (pair for pair in zip(word_forms, synonym_forms, strict=True) if pair[0] != pair[1])


class SynonymLexicon:
    """A CandidateGenerator that returns a word's synonyms in the lexicon `name`, with the same inflection.

    Raises VlarmorError if the file is unreadable, too large, malformed or without a usable entry.
    """

    def __init__(self, name: str) -> None:
        self._synonyms: dict[str, dict[str, bool]] = defaultdict(dict)
        """Maps a word to each synonym, and to whether that applies only to a verb."""
        self._phrases: dict[str, list[tuple[int, Phrase]]] = defaultdict(list)
        """Maps a word to each fixed phrase that contains it, with its index there."""
        path, skipped_count = get_lexicon_path(name), 0
        with wrap_errors(f"attack.meaning.synonyms: {path}", OSError, UnicodeError):
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise VlarmorError(f"{path}: is larger than {_MAX_FILE_BYTES:,} bytes, the limit for a lexicon")
            lines = path.read_text("utf-8-sig").splitlines()
        for line_number, line in enumerate(lines, 1):
            with wrap_errors(f"{path}, line {line_number}", ValueError):
                skipped_count += self._add_line(line.partition("#")[0].strip().lower())
        if not self._synonyms:
            raise VlarmorError(f"{path}: has no pair of single words, such as `couch, sofa`")
        if skipped_count:
            logger.warning(f"{path}: {skipped_count} pairs are skipped, because a substitution replaces a single word.")

    def _add_line(self, line: str) -> int:
        """Add the entry `line`, and return the number of its pairs that are not two single words."""
        skipped_count = 0
        if line.startswith(_PHRASE_PREFIX):
            phrase = [set(alternatives.split("|")) for alternatives in line.removeprefix(_PHRASE_PREFIX).split()]
            for index, alternatives in enumerate(phrase):
                for word in alternatives:
                    self._phrases[word].append((index, phrase))
        elif line:
            for word, synonym in _iter_line_pairs(line.removeprefix(_VERB_PREFIX)):
                if all(find_word_spans(text) == [(0, len(text))] for text in (word, synonym)):
                    self._synonyms[word][synonym] = line.startswith(_VERB_PREFIX)
                else:
                    skipped_count += 1
        return skipped_count

    def __call__(self, requests: Sequence[tuple[str, Span]]) -> list[list[str]]:
        """Return, for each (caption, word span) of `requests`, the synonyms that fit there, in the word's case."""
        return [self._list_synonyms(caption, span) for caption, span in requests]

    def _list_synonyms(self, caption: str, span: Span) -> list[str]:
        word = caption[slice(*span)]
        if not (synonyms := self._synonyms.get(word.lower())):
            return []
        spans = find_word_spans(caption)
        words, index = [caption[slice(*other)].lower() for other in spans], spans.index(span)
        if "-" in caption[max(0, span[0] - 1) : span[1] + 1] or self._is_in_fixed_phrase(words, index):
            return []
        previous = words[index - 1] if index else ""
        return [
            match_letter_case(synonym, word)
            for synonym, is_verb in synonyms.items()
            if not (is_verb and previous in _DETERMINERS)
            # The article is not edited, so it must agree with the synonym too.
            and (previous not in ("a", "an") or (previous == "an") == bool(_VOWEL_SOUND.match(synonym)))
        ]

    def _is_in_fixed_phrase(self, words: list[str], index: int) -> bool:
        return any(
            0 <= index - offset <= len(words) - len(phrase)
            and all(map(set.__contains__, phrase, words[index - offset :]))
            for offset, phrase in self._phrases.get(words[index], ())
        )
