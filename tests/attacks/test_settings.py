import subprocess
import sys

import pytest

from vlarmor.attacks import Attack, AttackSettings
from vlarmor.runtime.errors import VlarmorError


def test_settings_validate_name_without_importing_torch():
    code = "import sys, vlarmor.attacks as a; a.AttackSettings(name='pgd'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["pgdd", ["pgd"], None])
def test_parse_rejects_unregistered_name(name):
    with pytest.raises(VlarmorError, match="unknown attack"):
        AttackSettings.parse({"name": name}, "attack")


@pytest.mark.parametrize(
    ("eps", "message"), [(8, "as a fraction"), (0.03, "7.65/255"), ("2/0", "not a number"), (0, "between")]
)
def test_parse_rejects_eps_not_representable_in_8_bits(eps, message):
    with pytest.raises(VlarmorError, match=message):
        AttackSettings.parse({"eps": eps}, "attack")


def test_with_attack_name_resets_gradient_ranking_for_other_attack(albef, make_attack_settings, pool):
    gradient_settings = make_attack_settings("sam-aet-fast", ranking="gradient")
    variants = (
        make_attack_settings("sam-aet-fast"),
        gradient_settings,
        gradient_settings.with_attack_name("sam-aet-fast"),
        gradient_settings.with_attack_name("margin-tr"),
    )
    rankings = [Attack(albef, settings, pool).identity["attack"]["ranking"] for settings in variants]
    assert rankings == ["deletion", "gradient", "gradient", "deletion"]


def test_with_training_defaults_keeps_meaning_unless_disabled():
    variants = [AttackSettings(meaning={"keep": keep}) for keep in (None, True, False)]
    assert [settings.with_training_defaults().meaning.keep for settings in variants] == [True, True, False]
