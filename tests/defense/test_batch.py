from dataclasses import replace

import pytest
import torch

from support import make_train_settings
from vlarmor.attacks.text.masked_lm import MaskedLm
from vlarmor.attacks.text.search import build_caption_editor
from vlarmor.data.threat_model import is_within_word_budget
from vlarmor.data.word_spans import diff_words
from vlarmor.defense.batch import AdversarialBatch
from vlarmor.defense.context import TrainingContext
from vlarmor.defense.memory_bank import CaptionMemoryBank, ImageMemoryBank
from vlarmor.defense.methods import METHODS
from vlarmor.models import hash_weights


@pytest.fixture
def make_batch(albef, shards, masked_lm):
    def build_batch(samples=None, **overrides):
        settings = make_train_settings(**overrides)
        settings = METHODS[settings.method].apply_defaults(settings)
        memory_bank = CaptionMemoryBank(albef, hash_weights(albef), shards, settings.bank)
        image_bank = ImageMemoryBank(albef, hash_weights(albef), shards, settings.image_bank, shards.digest)
        editor = build_caption_editor(MaskedLm(masked_lm, 3, albef.device, albef.dtype))
        context = TrainingContext(
            albef, albef, shards.threat_model, settings, 20.0, memory_bank, image_bank, [editor], "en"
        )
        return AdversarialBatch(context, samples or list(shards), 0)

    return build_batch


@pytest.mark.parametrize("method", ["vlarmor", "fare", "tecoa", "mat"])
@pytest.mark.parametrize(("eps_fraction", "eps_255"), [(1, 8), (0.25, 2)])
def test_refresh_images_increases_objective_within_budget(make_batch, albef, method, eps_fraction, eps_255):
    batch = make_batch(method=method)
    objective, clean = METHODS[method].build_attack_objective(batch), batch.clean_pixels
    start = clean.lerp(batch.adversarial_pixels, eps_fraction) if method == "vlarmor" else clean
    batch.refresh_images(objective, eps_fraction)
    before, after = (
        objective(albef.encode_images(pixels), slice(None)) for pixels in (start, batch.adversarial_pixels)
    )
    assert after.mean() > before.mean()
    assert (batch.adversarial_pixels - clean).abs().max() * 255 == pytest.approx(eps_255, abs=1e-3)


def test_refresh_captions_changes_one_word_regardless_of_stored_captions(make_batch, shards):
    samples = [replace(sample, adversarial_captions=sample.captions, metadata={}) for sample in shards]
    batch = make_batch(samples, adversarial_captions=1, refresh_captions=1, typos=0)
    assert batch.adversarial_captions == batch.clean_captions
    batch.refresh_captions()
    assert batch.adversarial_captions != batch.clean_captions
    for clean, adversarial in zip(batch.clean_captions, batch.adversarial_captions, strict=True):
        assert is_within_word_budget(clean, adversarial, 1)


@pytest.mark.parametrize(
    ("bank_size", "hard_negatives", "negative_count"), [(0, False, 0), (0, True, 5), (5000, False, 35)]
)
def test_candidates_of_single_image_include_its_captions_and_configured_negatives(
    make_batch, shards, bank_size, hard_negatives, negative_count
):
    candidates = make_batch([shards[0]], bank=bank_size, hard_negatives=hard_negatives).candidates
    negative_mask = ~candidates.positive_mask & ~candidates.excluded_mask
    assert (int(candidates.positive_mask.sum()), int(negative_mask.sum())) == (5, negative_count)


def test_adversarial_examples_do_not_depend_on_other_samples_in_batch(make_batch, shards):
    single_batch, full_batch = make_batch([shards[0]], start="random", bank=7), make_batch(start="random", bank=7)
    for batch in (single_batch, full_batch):
        batch.refresh_images(METHODS["vlarmor"].build_attack_objective(batch), 1)
    assert single_batch.adversarial_captions == full_batch.adversarial_captions[:4]
    assert torch.isclose(single_batch.adversarial_pixels[0], full_batch.adversarial_pixels[0]).float().mean() > 0.99


def test_adversarial_captions_get_one_to_max_typos_that_differ_between_steps(make_batch, shards):
    samples = [replace(sample, adversarial_captions=sample.captions, metadata={}) for sample in shards]
    batch = make_batch(samples, typos=2)
    pairs = zip(batch.clean_captions, batch.adversarial_captions, strict=True)
    assert {len(diff_words(*pair)) for pair in pairs} == {1, 2}
    next_batch = AdversarialBatch(batch.context, samples, 1)
    assert not set(batch.adversarial_captions) & set(next_batch.adversarial_captions)
    image_only_batch = AdversarialBatch(replace(batch.context, typo_language=None), samples, 0)
    assert image_only_batch.adversarial_captions == batch.clean_captions


def test_adversarial_captions_include_stored_alternatives(make_batch, shards):
    captions = set(make_batch(typos=0).adversarial_captions)
    chosen = {caption for sample in shards for caption in sample.adversarial_captions}
    alternatives = {text for sample in shards for texts in sample.metadata["alternative_captions"] for text in texts}
    assert captions & chosen and captions & alternatives and captions <= chosen | alternatives


@pytest.mark.parametrize("image_bank", [0, 2, 100])
def test_reference_embeddings_do_not_depend_on_image_bank(make_batch, image_bank):
    batch = make_batch(image_bank=image_bank)
    torch.testing.assert_close(batch.reference_embeddings, batch.reference_image.embedding)


def test_image_bank_loss_excludes_images_that_share_the_caption(make_batch, albef, shards):
    samples = [shards[0], replace(shards[1], captions=shards[0].captions), shards[2]]
    bank, batch = ImageMemoryBank(albef, hash_weights(albef), samples, 3, "shared captions"), make_batch(samples[:1])
    images = bank.get_embeddings([sample.key for sample in samples])
    text = albef.encode_texts(batch.clean_captions).embedding
    expected = -(20 * text @ images[[0, 2]].T).log_softmax(1)[:, 0]
    torch.testing.assert_close(bank.compute_loss(text, images[:1], batch.build_labels(), 20), expected)


def test_encode_caption_groups_keeps_caption_order(make_batch, albef, monkeypatch):
    monkeypatch.setattr("vlarmor.defense.batch.infer_text_batch_size", lambda model: 8)
    batch = make_batch()
    actual, expected = (
        batch.encode_caption_groups(albef, batch.clean_captions),
        albef.encode_texts(batch.clean_captions),
    )
    torch.testing.assert_close(actual.embedding, expected.embedding)
    assert torch.equal(actual.mask, expected.mask)
