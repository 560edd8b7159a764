import copy

import pytest
import torch

from vlarmor.attacks import Attack
from vlarmor.runtime.errors import VlarmorError


def test_sample_is_independent_of_other_samples_in_batch(albef, make_attack_settings, pairs, pool):
    batched = Attack(albef, make_attack_settings(), pool)(pairs)[2]
    (single,) = Attack(albef, make_attack_settings(), pool)(pairs.select([2]))
    assert single.adversarial_captions == batched.adversarial_captions
    assert single.metadata["negatives"] == batched.metadata["negatives"]
    assert (single.adversarial == batched.adversarial).float().mean() > 0.99  # Rounding may flip a few gradient signs.


def test_seed_determines_random_draws(clip, make_attack_settings, pairs):
    first, same_seed, other_seed = (
        Attack(clip, make_attack_settings("noise", seed=seed))(pairs)[0].adversarial for seed in (0, 0, 1)
    )
    assert torch.equal(first, same_seed) and not torch.equal(first, other_seed)


def test_attack_does_not_modify_model_in_training(albef, make_attack_settings, pairs):
    model = copy.deepcopy(albef).train().requires_grad_(True)
    Attack(model, make_attack_settings("pgd"))(pairs)
    assert model.training and all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_attack_ignores_later_changes_to_frozen_model(albef, make_attack_settings, pairs):
    model = copy.deepcopy(albef)
    attack = Attack(model, make_attack_settings("pgd"), precision="fp32")
    expected = attack(pairs)[0].adversarial
    model.vision_proj.weight.neg_()
    model.train().requires_grad_(True)
    assert torch.equal(attack(pairs)[0].adversarial, expected) and not attack.surrogate.training


def test_bf16_attack_keeps_perturbation_in_float32(albef, make_attack_settings, pairs, pool):
    attack = Attack(albef, make_attack_settings(), pool, precision="bf16")
    assert (attack.surrogate.dtype, attack.run_steps(pairs).current.pixels.dtype) == (torch.bfloat16, torch.float32)
    assert max((sample.adversarial.int() - sample.clean.int()).abs().max() for sample in attack(pairs)) == 8
    assert albef.dtype == torch.float32


def test_attack_raises_on_non_finite_gradient(clip, make_attack_settings, pairs):
    model = copy.deepcopy(clip)
    next(model.network.vision_model.parameters()).fill_(torch.nan)
    with pytest.raises(VlarmorError, match="not finite"):
        Attack(model, make_attack_settings("pgd"))(pairs)


def test_constructor_rejects_missing_pool_and_unsupported_modality(clip, make_attack_settings):
    with pytest.raises(VlarmorError, match="needs a pool"):
        Attack(clip, make_attack_settings())
    with pytest.raises(VlarmorError, match="does not attack the modality 'text'"):
        Attack(clip, make_attack_settings("pgd", modality="text"))


def test_default_settings_match_paper(clip, pool):
    settings = Attack(clip, pool=pool).settings
    assert (settings.name, settings.eps, settings.steps) == ("sam-aet+cfsa", 2 / 255, 10)
    assert settings.get_step_size(10) == 0.5 / 255
