import pytest
import torch

from vlarmor.attacks import Attack
from vlarmor.attacks.objectives.cosine import compute_image_direction
from vlarmor.attacks.objectives.hidden_state import compute_layer_similarity


def compute_fused_similarity(model, samples):
    def fuse_fields(image_field, caption_field):
        text = model.encode_texts([caption for sample in samples for caption in getattr(sample, caption_field)])
        image = model.encode_images(torch.stack([getattr(sample, image_field) for sample in samples]))
        return model.fuse(image, text, torch.arange(len(samples)).repeat_interleave(5)).layers, text.mask

    layers, mask = fuse_fields("adversarial", "adversarial_captions")
    clean_layers, clean_mask = fuse_fields("clean", "captions")
    return float(compute_layer_similarity(layers, clean_layers, mask, clean_mask).mean())


@pytest.mark.parametrize("modality", ["both", "image", "text"])
def test_cfsa_reduces_fused_similarity(albef, make_attack_settings, pairs, pool, modality):
    first_stage, refined = (
        compute_fused_similarity(albef, Attack(albef, make_attack_settings(name, modality=modality), pool)(pairs))
        for name in ("sam-aet", "sam-aet+cfsa")
    )
    assert refined < first_stage


def test_gate_opens_only_above_tau(albef, make_attack_settings, pairs, pool):
    first_stage = Attack(albef, make_attack_settings("sam-aet"), pool)(pairs)
    scores = [sample.metadata["gate"]["score"] for sample in Attack(albef, make_attack_settings(), pool)(pairs)]
    tau = sorted(scores)[1]
    refined = Attack(albef, make_attack_settings(cfsa={"tau": tau}), pool)(pairs)
    for score, before, after in zip(scores, first_stage, refined, strict=True):
        assert after.metadata["gate"]["open"] == (score > tau)
        assert torch.equal(before.adversarial, after.adversarial) == (score <= tau)
        assert score > tau or before.adversarial_captions == after.adversarial_captions


def test_gate_scores_adversarial_image_against_clean_captions(albef, make_attack_settings, pairs, pool):
    for sample in Attack(albef, make_attack_settings(), pool, "fp32")(pairs):
        image = albef.encode_images(sample.adversarial[None]).embedding[0]
        cosines = albef.encode_texts(sample.captions).embedding @ image
        assert sample.metadata["gate"]["final_score"] == pytest.approx(float(cosines.mean()), abs=2e-3)


def test_keep_weight_preserves_first_stage_objective(albef, make_attack_settings, pairs, pool):
    def sum_objectives(keep):
        attack = Attack(albef, make_attack_settings(cfsa={"keep": keep, "steps": 6}, modality="image"), pool)
        images = albef.encode_images(torch.stack([sample.adversarial for sample in attack(pairs)]))
        return (images.embedding * compute_image_direction(attack.run_steps(pairs))).sum()

    assert sum_objectives(10) > sum_objectives(0)


def test_cfsa_reduces_encoder_layer_similarity_of_dual_encoder(clip, make_attack_settings, pairs, pool):
    def compute_similarity(name):
        samples = Attack(clip, make_attack_settings(name, cfsa={"keep": 0}, modality="image"), pool)(pairs)
        images = (torch.stack([getattr(sample, field) for sample in samples]) for field in ("adversarial", "clean"))
        return compute_layer_similarity(*(clip.encode_images(pixels, layers=True).layers for pixels in images))

    assert (compute_similarity("sam-aet+cfsa") < compute_similarity("sam-aet")).all()


def test_cfsa_attacks_and_records_second_surrogate(albef, clip, get_model_spec, make_attack_settings, pairs, pool):
    attack = Attack(clip, make_attack_settings(cfsa={"layers": get_model_spec("albef")}), pool)
    first_stage = Attack(clip, make_attack_settings("sam-aet"), pool)
    assert compute_fused_similarity(albef, attack(pairs)) < compute_fused_similarity(albef, first_stage(pairs))
    cfsa = attack.resolve_cfsa()
    assert (cfsa.layers, cfsa.second_surrogate.name) == ("borrowed", "albef:albef.pth")
