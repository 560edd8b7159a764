import pytest
import torch

from support import WORDS
from vlarmor.attacks.text.masked_lm import MaskedLm


@pytest.fixture(scope="module")
def generator(masked_lm):
    return MaskedLm(masked_lm, 100, torch.device("cpu"), torch.float32)


def test_substitutes_are_complete_words_other_than_original(generator):
    assert set(generator([("a dog runs", (2, 5))])[0]) == set(WORDS) - {"dog"}


def test_substitutes_are_ranked_by_logits_at_word_position(generator):
    input_ids = generator.tokenizer("the dog runs", return_tensors="pt")["input_ids"]
    logits = generator.model(input_ids=input_ids).logits[0, 2]
    expected = sorted(set(WORDS) - {"dog"}, key=lambda word: -logits[generator.tokenizer.convert_tokens_to_ids(word)])
    assert generator([("the dog runs", (4, 7)), ("a much longer caption pads the batch", (2, 6))])[0] == expected


@pytest.mark.parametrize(("word", "expected"), [("Dog", "Cat"), ("DOG", "CAT"), ("dogs", "cat")])
def test_substitutes_match_case_of_original(generator, word, expected):
    assert expected in generator([(f"{word} runs", (0, len(word)))])[0]
