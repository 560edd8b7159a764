import torch

from vlarmor.attacks import Attack


def test_image_objective_increases_cosine_to_negative_captions(clip, make_attack_settings, pairs, pool):
    attack = Attack(clip, make_attack_settings("sam-aet", modality="image", steps=6), pool)
    baseline = Attack(clip, make_attack_settings("sa-aet", modality="image", steps=6), pool)
    for sample, baseline_sample in zip(attack(pairs), baseline(pairs), strict=True):
        negatives = clip.encode_texts(sample.metadata["negatives"]["captions"]).embedding
        images = clip.encode_images(torch.stack([sample.adversarial, baseline_sample.adversarial])).embedding
        score, baseline_score = images @ (negatives.mean(0) @ attack.prepare().subspace)
        assert score > baseline_score
        assert "negatives" not in baseline_sample.metadata


def test_text_objective_increases_cosine_to_negative_images(clip, make_attack_settings, pairs, pool):
    state = Attack(clip, make_attack_settings("sam-aet", modality="text", substitutes=10), pool).run_steps(pairs)
    baseline = Attack(clip, make_attack_settings("sa-aet", modality="text"), pool).run_steps(pairs)
    score, baseline_score = (
        (clip.encode_texts(captions).embedding * state.negatives.images).sum()
        for captions in (state.captions, baseline.captions)
    )
    assert score > baseline_score
