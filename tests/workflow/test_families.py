"""Every model family as an attack surrogate, an evaluation target and a hardened model."""

import pytest
import torch
from tiny_models import FAMILIES

from vlarmor.attacks import Attack, write_shards
from vlarmor.attacks.objectives.cosine import compute_image_direction
from vlarmor.data.word_spans import find_word_spans
from vlarmor.defense import HardenSettings
from vlarmor.models import hash_weights, load_model
from vlarmor.models.saliency import compute_word_saliency
from vlarmor.workflow import evaluate, harden

pytestmark = pytest.mark.parametrize("family", [*FAMILIES, "towers", "fused_towers"])


@pytest.fixture(scope="module")
def albef_shards(albef, make_attack_settings, pairs, tmp_path_factory):
    return write_shards(Attack(albef, make_attack_settings("sga")), pairs, tmp_path_factory.mktemp("albef_shards"), 9)


def test_attack_on_family_maximizes_objective_and_edits_captions(
    family, get_model_spec, make_attack_settings, pairs, pool
):
    model = load_model(get_model_spec(family))
    attack = Attack(model, make_attack_settings(cfsa={"keep": 10}), pool)  # CFSA's own term competes with it.
    direction, samples = compute_image_direction(attack.run_steps(pairs)), attack(pairs)
    clean, adversarial = (
        (
            model.encode_images(torch.stack([getattr(sample, attribute) for sample in samples])).embedding * direction
        ).sum(1)
        for attribute in ("clean", "adversarial")
    )
    assert (adversarial > clean).all()
    assert all(
        sample.metadata["gate"]["open"] and sample.clean.shape[1:] == model.preprocess.size for sample in samples
    )
    assert any(sample.adversarial_captions != sample.captions for sample in samples)


def test_compute_word_saliency_is_zero_beyond_token_limit(family, get_model_spec):
    model, caption = load_model(get_model_spec(family)), "red dog, " * 300
    (weights,) = compute_word_saliency(
        model, [caption], model.encode_texts(["star"]).embedding, [find_word_spans(caption)]
    )
    assert weights[0] > 0 and weights[1] > 0
    assert (weights[-1] == 0) == (family != "custom")  # The custom model has no token limit.


def test_evaluate_ranks_every_query_on_family(family, get_model_spec, albef_shards):
    (trial,) = evaluate([get_model_spec(family)], [albef_shards.directory]).trials
    assert trial.setting == ("white_box" if family == "albef" else "transfer")
    assert len(trial.attacked.tr) == 4 and len(trial.attacked.ir) == 20 and len(set(trial.clean.ir)) > 1


def test_harden_exports_model_of_same_family(family, get_model_spec, albef_shards, tmp_path):
    base_model = load_model(get_model_spec(family))
    spec = harden(
        get_model_spec(family),
        [albef_shards.directory],
        tmp_path / "model",
        HardenSettings(batch_size=4, lr=3e-4, refresh_captions=1),
    )
    hardened_model = load_model(spec)
    assert (
        type(hardened_model).__name__ == type(base_model).__name__
        and hardened_model.preprocess == base_model.preprocess
    )
    assert hardened_model.record["base_sha256"] == hash_weights(base_model) != hash_weights(hardened_model)
    assert "8/255" in (tmp_path / "model" / "README.md").read_text()
