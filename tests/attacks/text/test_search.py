import torch

from support import make_pairs_with_captions
from vlarmor.attacks import Attack
from vlarmor.attacks.text.search import WordSearch, build_caption_editor, build_leave_one_out_importance
from vlarmor.data.word_spans import diff_words, find_word_spans
from vlarmor.models import Encoded

WORD_WEIGHTS = {"dog": 3.0, "grass": 2.0, "runs": 1.0, "the": 9.0, "cat": 4.0, "bird": 8.0}


def encode_captions(captions):
    return Encoded(torch.tensor([[sum(WORD_WEIGHTS.get(word, 0.0) for word in text.split())] for text in captions]))


def sum_word_weights(texts, caption_indices):
    return encode_captions(texts).embedding[:, 0]


def make_search(captions, substitutes, constraint=None, **options):
    importance = build_leave_one_out_importance(encode_captions)
    return WordSearch(
        captions,
        importance,
        build_caption_editor(lambda requests: [substitutes] * len(requests), constraint),
        **options,
    )


def test_rank_words_orders_by_leave_one_out_distance_and_skips_stop_words():
    caption = "the dog runs on grass"
    (spans,) = make_search([caption], []).rank_words()
    assert [caption[start:end] for start, end in spans] == ["dog", "grass", "runs"]


def test_search_selects_best_substitute_for_top_word():
    assert make_search(["the dog runs"], ["cat", "bird", "runs"]).find_best_captions(sum_word_weights, [0]) == [
        "the bird runs"
    ]


def test_search_tries_next_word_if_no_substitute_improves_objective():
    assert make_search(["dog runs", "dog"], ["grass"]).find_best_captions(sum_word_weights, [0, 1]) == [
        "dog grass",
        "dog",
    ]


def test_search_with_larger_breadth_can_select_lower_ranked_word():
    results = [
        make_search(["dog runs"], ["cat"], breadth=breadth).find_best_captions(sum_word_weights, [0])
        for breadth in (1, 2)
    ]
    assert results == [["cat runs"], ["dog cat"]]


def test_search_falls_back_to_weaker_candidate_or_clean_caption_if_constraint_rejects():
    def allow_one_candidate(pairs):
        return [candidate == "dog cat" for _, candidate in pairs]

    search = make_search(["dog runs", "grass"], ["bird", "cat"], constraint=allow_one_candidate)
    assert search.find_best_captions(sum_word_weights, [0, 1]) == ["dog cat", "grass"]


def test_search_generates_candidates_once_for_all_captions_and_searches():
    request_counts = []

    def generate_candidates(requests):
        request_counts.append(len(requests))
        return [["bird"] for _ in requests]

    importance = build_leave_one_out_importance(encode_captions)
    search = WordSearch(["dog runs", "cat runs", "grass"], importance, build_caption_editor(generate_candidates))
    for _ in range(2):
        assert search.find_best_captions(sum_word_weights, range(3)) == ["bird runs", "bird runs", "bird"]
    assert [count for count in request_counts if count] == [3]


def test_substitution_preserves_case_spacing_and_punctuation(clip, make_attack_settings):
    caption = 'The  "Big" Dog, é-RUNS (fast)!'
    sample = Attack(clip, make_attack_settings("bert-attack"))(make_pairs_with_captions([caption]))[0]
    ((index, original, substitute),) = diff_words(caption, sample.adversarial_captions[0])
    start, end = find_word_spans(caption)[index]
    assert sample.adversarial_captions[0] == caption[:start] + substitute + caption[end:]
    assert caption[start:end] == original != substitute


def test_attack_handles_edge_case_captions(albef, make_attack_settings, pool):
    captions = ["and so on, or not", "?!", "red dog " * 250, "草の上を犬が走る", "Собака бежит", "x" * 2000, "dog"]
    regular, edge_case = Attack(albef, make_attack_settings(), pool)(
        make_pairs_with_captions(["a blue star"], captions)
    )
    assert (len(regular.adversarial_captions), len(edge_case.adversarial_captions)) == (1, 7)
    assert edge_case.adversarial_captions[:2] == captions[:2]
    assert [len(diff_words(captions[index], edge_case.adversarial_captions[index])) for index in (2, 6)] == [1, 1]
