import pytest

from vlarmor.attacks import Attack
from vlarmor.runtime.errors import VlarmorError


def test_resolve_cfsa_reports_selected_layers(albef, clip, get_model_spec, make_attack_settings, pool):
    assert Attack(albef, make_attack_settings(), pool).resolve_cfsa().layers == "fusion"
    assert Attack(clip, make_attack_settings(), pool).resolve_cfsa().layers == "towers"
    assert Attack(clip, make_attack_settings(cfsa={"layers": "skip"}), pool).resolve_cfsa().layers == "skipped"
    with pytest.raises(VlarmorError, match=r"attack\.cfsa\.layers: .* has no fusion encoder"):
        Attack(clip, make_attack_settings(cfsa={"layers": get_model_spec("clip")}), pool)


def test_calibrated_gate_opens_for_gate_rate_of_pool(clip, make_attack_settings, pool):
    attack = Attack(clip, make_attack_settings(cfsa={"tau": None, "calibration_size": 19}, modality="image"), pool)
    assert sum(sample.metadata["gate"]["open"] for sample in attack(pool.take_first(19))) == 12
    assert attack.resolve_cfsa().calibrated


def test_calibration_time_counts_as_setup(albef, make_attack_settings, pool):
    attack = Attack(albef, make_attack_settings(cfsa={"tau": None, "calibration_size": 3}, seed=41), pool)
    assert attack.resolve_cfsa().calibrated and set(attack.seconds) == {"setup"}
    attack(pool.take_first(3))
    assert attack.seconds["pixels"] > 0
