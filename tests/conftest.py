import functools
import os

os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error", ACCELERATE_USE_CPU="true")
os.environ.update(OMP_NUM_THREADS="1")  # Two workers with several threads each would contend for the cores.

import color_histogram_model
import pytest
from color_histogram_model import build_color_histogram_model
from hypothesis import settings
from tiny_models import FAMILIES

from support import write_judge, write_masked_lm, write_towers
from vlarmor.attacks import Attack, AttackSettings, write_shards
from vlarmor.demo.dataset import load_scenes
from vlarmor.models import load_model
from vlarmor.runtime.logging import install_console_handler

install_console_handler()
settings.register_profile("deterministic", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("deterministic")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["VLARMOR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def get_model_spec(tmp_path_factory):
    """Return a function that writes a family's tiny model once and returns its spec. Tests must not edit its files."""
    writers = FAMILIES | {"towers": write_towers, "fused_towers": functools.partial(write_towers, fusion_layers=1)}
    return functools.cache(lambda family: writers[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def albef(get_model_spec):
    return load_model(get_model_spec("albef"))


@pytest.fixture(scope="session")
def clip(get_model_spec):
    return load_model(get_model_spec("clip"))


@pytest.fixture(scope="session")
def masked_lm(tmp_path_factory):
    return write_masked_lm(tmp_path_factory.mktemp("masked_lm"))


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    return write_judge(tmp_path_factory.mktemp("judge"))


@pytest.fixture(scope="session")
def make_attack_settings(masked_lm):
    """Return a factory of attack settings for tiny models: few steps, and by default a gate that always opens."""

    def make_settings(name="sam-aet+cfsa", cfsa=None, **overrides):
        values = {"eps": "8/255", "steps": 3, "substitutes": 3, "masked_lm": masked_lm, **overrides}
        return AttackSettings(name=name, cfsa={"tau": -1, "steps": 3} | (cfsa or {}), **values)

    return make_settings


@pytest.fixture(scope="session")
def pool():
    return load_scenes("train").take_first(24)


@pytest.fixture(scope="session")
def pairs():
    return load_scenes("test").take_first(4)


@pytest.fixture(scope="session")
def shards(albef, make_attack_settings, pool, tmp_path_factory):
    """Eight training samples with both modalities attacked, and with mined negatives."""
    attack = Attack(albef, make_attack_settings("sam-aet-fast"), pool)
    return write_shards(attack, pool.take_first(8), tmp_path_factory.mktemp("shards"), 3)


@pytest.fixture(scope="session")
def color_histogram_spec(tmp_path_factory):
    """The spec of a model that has high recall on the scenes and is vulnerable to small perturbations."""
    directory = tmp_path_factory.mktemp("color_histogram_spec")
    build_color_histogram_model().export(directory)
    return f"python:{color_histogram_model.__file__}:build_color_histogram_model@{directory}"
