"""A job hashes each retrieval model's weights once, and loads each language model once."""

import hashlib
import inspect
from collections import Counter
from types import SimpleNamespace

import pytest

from support import ROOT, write_tower_pair
from vlarmor.attacks import Attack
from vlarmor.attacks.text.entailment import EntailmentConstraint
from vlarmor.attacks.text.masked_lm import MaskedLm
from vlarmor.data import DataSettings, load_pairs
from vlarmor.models import hash_weights, load_model
from vlarmor.runtime.job_scope import open_job_scope
from vlarmor.workflow import load_recipe, run
from vlarmor.workflow.recipe import TowersRecipe

DATA = {
    "train": {"path": "scenes", "split": "train", "limit": 8},
    "test": {"path": "scenes", "split": "test", "limit": 2},
}


@pytest.fixture
def count_digests(monkeypatch):
    """A function that returns how often `hash_weights` has computed each digest. Memoized calls do not count."""
    hashers = []

    def create_hasher():
        hashers.append(hashlib.sha256())
        return hashers[-1]

    monkeypatch.setattr(inspect.getmodule(hash_weights), "hashlib", SimpleNamespace(sha256=create_hasher))
    return lambda: Counter(hasher.hexdigest() for hasher in hashers)


@pytest.fixture
def language_model_load_counts(monkeypatch):
    """The number of constructor calls per language model class."""
    load_counts = Counter()
    for model_class in (MaskedLm, EntailmentConstraint):

        def count_and_initialize(self, *arguments, initialize=model_class.__init__):
            load_counts[type(self)] += 1
            initialize(self, *arguments)

        monkeypatch.setattr(model_class, "__init__", count_and_initialize)
    return load_counts


def test_harden_recipe_hashes_each_model_once_and_loads_each_language_model_once(
    get_model_spec, masked_lm, judge, count_digests, language_model_load_counts, tmp_path
):
    clip, albef, siglip = map(get_model_spec, ("clip", "albef", "siglip"))
    ensemble = f"ensemble:{albef}+{siglip}"
    overrides = [
        f"output={tmp_path}",
        f"model={clip}",
        f"data={DATA}",
        f"attack={{name: sep-attack, eps: 8/255, steps: 1, masked_lm: {masked_lm}, meaning: {{judge: {judge}}}}}",
        "attack.cfsa.steps=1",
        "generate={}",
        "train={epochs: 1, batch_size: 4, lr: 1e-3, refresh_captions: 1, max_clean_drop: 100}",
        f"evaluate={{steps: [1], transfer: [sep-attack, pgd], surrogates: ['{albef}', '{ensemble}']}}",
        "evaluate.spam.steps=1",
    ]
    results = run(load_recipe(ROOT / "recipes" / "advtrain_albef.yaml", overrides))
    digest_counts = count_digests()
    assert [trial.stage for trial in results.trials if trial.attack == "worst-case"] == ["before", "after"]
    assert language_model_load_counts == {MaskedLm: 1, EntailmentConstraint: 1}
    specs = clip, albef, siglip, ensemble, tmp_path / "model"
    assert digest_counts == {hash_weights(load_model(spec)): 1 for spec in specs}


def test_towers_recipe_hashes_trained_model_once(count_digests, tmp_path):
    towers, train = write_tower_pair(tmp_path), {"epochs": 1, "batch_size": 8}
    results = run(TowersRecipe(output=str(tmp_path / "run"), data=DATA, towers=towers, train=train))
    assert count_digests()[results.trials[0].model_sha256] == 1


def test_cfsa_calibrations_hash_second_surrogate_once(
    clip, get_model_spec, masked_lm, count_digests, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path))
    pool, cfsa = load_pairs(DataSettings(**DATA["train"])), {"layers": get_model_spec("albef")}
    with open_job_scope():
        for steps in (1, 2):
            settings = {"name": "sam-aet+cfsa", "steps": steps, "masked_lm": str(masked_lm), "cfsa": cfsa}
            assert Attack(clip, settings, pool).resolve_cfsa().calibrated
    digest_counts = count_digests()
    del digest_counts[hash_weights(clip)]  # The caller owns this model, and may change it between attacks.
    assert list(digest_counts.values()) == [1]
