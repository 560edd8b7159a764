from itertools import count

import pytest

from support import find_changed_tensors, make_train_settings
from vlarmor.defense import harden_model
from vlarmor.models import load_model
from vlarmor.training import trainer
from vlarmor.training.checkpoints import CheckpointManager


def set_step_seconds(monkeypatch, seconds):
    monkeypatch.setattr(trainer, "perf_counter", count(0, seconds).__next__)


def harden_in_two_minutes(model, shards, directory, **overrides):
    settings = make_train_settings(**{"epochs": 50, "max_minutes": 2, "checkpoint_minutes": 0} | overrides)
    return load_model(harden_model(model, [shards], directory, settings))


def test_max_minutes_shortens_schedule_and_resumes_to_same_weights(clip, shards, tmp_path, monkeypatch):
    set_step_seconds(monkeypatch, 14)
    expected = harden_in_two_minutes(clip, shards, tmp_path / "uninterrupted")
    assert len(expected.record["losses"]) == expected.record["chosen"]["step"] == 8
    save_if_due = CheckpointManager.save_if_due

    def save_and_interrupt(self, history):
        save_if_due(self, history)
        if len(history) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointManager, "save_if_due", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        harden_in_two_minutes(clip, shards, tmp_path / "resumed")
    set_step_seconds(monkeypatch, 1)  # A faster machine keeps the schedule.
    assert not find_changed_tensors(expected, harden_in_two_minutes(clip, shards, tmp_path / "resumed"))


def test_max_minutes_does_not_extend_epochs(clip, shards, tmp_path):
    assert len(harden_in_two_minutes(clip, shards, tmp_path / "model", epochs=3).record["losses"]) == 6


def test_max_minutes_holds_when_it_allows_fewer_steps_than_are_usually_timed(clip, shards, tmp_path, monkeypatch):
    set_step_seconds(monkeypatch, 50)
    record = harden_in_two_minutes(clip, shards, tmp_path / "model").record
    assert len(record["losses"]) == record["chosen"]["step"] == 2
