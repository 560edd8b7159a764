"""Caching of the demo models. The trainers are replaced by stubs that write tiny random models."""

from pathlib import Path
from unittest.mock import Mock

import pytest
from tiny_models import build_tiny_albef

from support import write_masked_lm
from vlarmor.demo import models
from vlarmor.demo.models import train_demo_model_if_missing
from vlarmor.models import export_model
from vlarmor.models.demo_names import COMPACT_ALBEF, COMPACT_LM, resolve_demo_model

MODEL_WRITERS = {
    COMPACT_ALBEF: lambda pairs, directory: export_model(build_tiny_albef(), directory, {}),
    COMPACT_LM: lambda pairs, directory: write_masked_lm(directory),
}


@pytest.fixture(autouse=True)
def trainers(tmp_path, monkeypatch):
    """The stub trainers by model name. The cache starts empty."""
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path))
    stubs = {name: Mock(side_effect=write_model) for name, write_model in MODEL_WRITERS.items()}
    monkeypatch.setattr(models, "_TRAINERS", stubs)
    return stubs


@pytest.mark.parametrize("name", MODEL_WRITERS)
def test_train_demo_model_if_missing_deletes_and_retrains_damaged_model(name, trainers, capsys):
    train_demo_model_if_missing(name)
    directory = Path(resolve_demo_model(name))
    weights_path = max(directory.iterdir(), key=lambda path: path.stat().st_size)
    weights_path.write_bytes(weights_path.read_bytes()[:100])
    (directory / "stale.txt").touch()

    train_demo_model_if_missing(name)
    assert trainers[name].call_count == 2
    assert not (directory / "stale.txt").exists()
    assert f"Warning: The cached {name} is damaged" in capsys.readouterr().err

    train_demo_model_if_missing(name)
    assert trainers[name].call_count == 2, "the retrained model loads, so it must be reused"


def test_train_demo_model_if_missing_ignores_other_names(trainers):
    train_demo_model_if_missing("hf:./model")
    assert not any(trainer.called for trainer in trainers.values())
