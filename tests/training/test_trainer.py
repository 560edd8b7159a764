"""The training loop, exercised through `harden_model`."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from support import find_changed_tensors, make_train_settings
from vlarmor.defense import harden_model, hardening
from vlarmor.defense.methods import METHODS
from vlarmor.models import load_model
from vlarmor.runtime.errors import VlarmorError
from vlarmor.training.schedule import compute_learning_rate
from vlarmor.training.settings import TrainSettings


def test_compute_learning_rate_warms_up_then_decays():
    rates = [compute_learning_rate(TrainSettings(lr=1, warmup=0.2), step, 10) for step in range(10)]
    assert rates[:3] == [0.5, 1, 1]
    assert rates[2:] == sorted(rates[2:], reverse=True) and 0 < rates[-1] < 0.05


def test_gradient_accumulation_matches_one_large_batch(clip, shards, tmp_path):
    def train_weights(accumulate):
        settings = make_train_settings(
            method="fare", refresh_steps=1, batch_size=4 // accumulate, accumulate=accumulate
        )
        spec = harden_model(clip, [shards], tmp_path / str(accumulate), settings)
        return parameters_to_vector(load_model(spec).parameters())

    initial, large_batch, accumulated = parameters_to_vector(clip.parameters()), train_weights(1), train_weights(2)
    assert torch.dist(large_batch, accumulated) < 0.05 * torch.dist(initial, large_batch)


def test_log_with_records_losses_and_rejects_unknown_tracker(clip, shards, tmp_path):
    harden_model(clip, [shards], tmp_path / "model", make_train_settings(log_with=["tensorboard"]))
    assert any(b"image_anchor" in path.read_bytes() for path in (tmp_path / "model.logs").rglob("events.*"))
    with pytest.raises(VlarmorError, match="did you mean 'tensorboard'"):
        harden_model(clip, [shards], tmp_path / "other", make_train_settings(log_with=["tensorbord"]))


def test_resumed_run_matches_uninterrupted_run(albef, shards, tmp_path, monkeypatch):
    settings = make_train_settings(checkpoint_minutes=0, accumulate=2, batch_size=2)
    method, batches = METHODS["vlarmor"], []
    uninterrupted = load_model(harden_model(albef, [shards], tmp_path / "uninterrupted", settings, "fp32"))

    def interrupt_sixth_batch(batch, model):
        batches.append(batch)
        if len(batches) == 6:
            raise KeyboardInterrupt
        return method.compute_losses(batch, model)

    monkeypatch.setitem(METHODS, "vlarmor", replace(method, compute_losses=interrupt_sixth_batch))
    with pytest.raises(KeyboardInterrupt):
        harden_model(albef, [shards], tmp_path / "model", settings, "fp32")
    assert not (tmp_path / "model").exists()
    optimizer_path = tmp_path / "model.checkpoints" / "step-2" / "optimizer.bin"
    optimizer_bytes = optimizer_path.read_bytes()
    optimizer_path.write_bytes(optimizer_bytes[:-1])
    with pytest.raises(VlarmorError, match=r"optimizer\.bin: checksum mismatch"):
        harden_model(albef, [shards], tmp_path / "model", settings, "fp32")
    optimizer_path.write_bytes(optimizer_bytes)
    monkeypatch.setattr(hardening, "perf_counter", count(step=1000).__next__)
    for _ in range(2):
        resumed = load_model(harden_model(albef, [shards], tmp_path / "model", settings, "fp32"))
        assert not find_changed_tensors(uninterrupted, resumed)
    assert len(batches) == 8 + 2
    assert resumed.record["preparation_seconds"] != 1000, "expected the duration of the first, uncached start"
    with pytest.raises(VlarmorError, match=r"train\.lr was 0\.001 and is now 0\.5"):
        harden_model(albef, [shards], tmp_path / "model", make_train_settings(lr=0.5))
