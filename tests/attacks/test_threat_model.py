import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vlarmor.attacks import Attack, AttackSettings
from vlarmor.attacks.threat_model import quantize_and_validate
from vlarmor.data.threat_model import is_within_word_budget
from vlarmor.data.word_spans import diff_words, find_word_spans
from vlarmor.runtime.errors import VlarmorError


def get_max_pixel_change(samples):
    return max(int((sample.adversarial.int() - sample.clean.int()).abs().max()) for sample in samples)


@settings(max_examples=15)
@given(eps_255=st.integers(1, 32), noise_std=st.floats(0, 2), seed=st.integers(0, 99))
def test_quantize_clamps_any_pixels_to_eps(clip, pairs, eps_255, noise_std, seed):
    attack = Attack(clip, AttackSettings(name="noise", eps=f"{eps_255}/255"))
    state = attack.run_steps(pairs)
    noise = torch.randn(state.current.pixels.shape, generator=torch.Generator().manual_seed(seed))
    state.set_pixels(state.current.pixels + noise_std * noise)
    assert get_max_pixel_change(quantize_and_validate(state, attack.threat_model)) <= eps_255


def test_quantize_rounds_to_nearest_uint8(clip, pairs):
    attack = Attack(clip, AttackSettings(name="noise"))
    state = attack.run_steps(pairs)
    state.set_pixels(state.clean.pixels - 1.4 / 255)
    assert get_max_pixel_change(quantize_and_validate(state, attack.threat_model)) == 1


def test_validate_rejects_second_changed_word(clip, make_attack_settings, pairs):
    attack = Attack(clip, make_attack_settings("bert-attack"))
    state = attack.run_steps(pairs)
    state.captions = [caption.upper() for caption in state.captions]
    with pytest.raises(VlarmorError, match="exceeded its budget"):
        quantize_and_validate(state, attack.threat_model)


@pytest.mark.parametrize(
    ("adversarial", "is_allowed"),
    [
        ("A cat runs.", True),
        ("A dog runs.", True),
        ("A cat sits.", False),
        ("A big dog runs.", False),
        ("A runs.", False),
        ("a cat runs.", False),
        ("A cat runs", False),
    ],
)
def test_word_budget_allows_only_one_substitution(adversarial, is_allowed):
    assert is_within_word_budget("A dog runs.", adversarial, 1) == is_allowed


def test_word_budget_splits_sentence_without_spaces():
    assert is_within_word_budget("犬が走る", "猫が走る", 1)
    assert not is_within_word_budget("犬が走る", "猫が座る", 1)


@given(st.text(st.characters(max_codepoint=0x24F)), st.data())
def test_diff_words_reports_any_substitution_as_one_edit(caption, data):
    assert diff_words(caption, caption) == []
    if spans := find_word_spans(caption):
        index = data.draw(st.integers(0, len(spans) - 1))
        start, end = spans[index]
        assert diff_words(caption, caption[:start] + "ωω" + caption[end:]) == [(index, caption[start:end], "ωω")]
