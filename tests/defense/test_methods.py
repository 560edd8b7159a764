import subprocess
import sys

import pytest

from vlarmor.defense import HardenSettings
from vlarmor.defense.methods import METHODS
from vlarmor.runtime.errors import VlarmorError


def test_settings_accept_only_registered_methods():
    assert [HardenSettings(method=name).method for name in METHODS] == list(METHODS)
    with pytest.raises(VlarmorError, match="method: unknown value 'tecao'; did you mean 'tecoa'"):
        HardenSettings.parse({"method": "tecao"}, "recipe.yaml")


def test_settings_and_registry_import_without_torch():
    program = "import sys, vlarmor.defense.settings, vlarmor.defense.methods; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", METHODS)
def test_published_methods_and_control_disable_vlarmor_features(name):
    settings = HardenSettings(method=name, anchor=1, denoise=2, bank=3)
    effective = METHODS[name].apply_defaults(settings)
    features = effective.start, effective.bank, effective.hard_negatives, effective.denoise
    ignored_names = METHODS[name].get_ignored_settings(settings)
    if name in ("vlarmor", "stored"):
        assert features == ("stored", 3, True, 2) and ignored_names == []
    elif name == "text":
        assert features == ("random", 3, False, 0) and ignored_names == ["denoise"]
    else:
        assert (effective.typos, effective.image_bank, effective.text_lr_scale, effective.lr) == (0, 0, 1, 2e-5)
        assert features == ("random", 0, False, 0) and ignored_names == ["anchor", "denoise", "bank"]


@pytest.mark.parametrize(
    ("batch_size", "rank_count", "step_count", "expected"),
    [(8, 1, 500, 2e-5), (2, 1, 500, 1e-5), (8, 4, 500, 4e-5), (64, 8, 500, 4e-5), (8, 1, 16_000, 5e-6)],
)
def test_default_lr_follows_global_batch_size_and_run_length(batch_size, rank_count, step_count, expected):
    assert HardenSettings(batch_size=batch_size).compute_peak_lr(step_count, rank_count) == pytest.approx(expected)
    assert HardenSettings(batch_size=batch_size, lr=0.1).compute_peak_lr(step_count, rank_count) == 0.1


def test_caption_refresh_settings_are_reported_as_ignored_without_refresh():
    method = METHODS["vlarmor"]
    assert method.get_ignored_settings(HardenSettings(synonyms="scenes")) == ["synonyms"]
    assert method.get_ignored_settings(HardenSettings(synonyms="scenes", refresh_captions=0.1)) == []
