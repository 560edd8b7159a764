"""Shard generation by independent jobs, and after out-of-memory errors."""

import pytest
import torch

from vlarmor.attacks import Attack, write_shards
from vlarmor.attacks.generation import write_part
from vlarmor.data import ShardSet
from vlarmor.demo.dataset import load_scenes
from vlarmor.runtime.errors import VlarmorError
from vlarmor.runtime.output_directory import lock_output_directory

SEVEN_PAIRS = load_scenes("test").take_first(7)


@pytest.fixture
def make_attack(clip, make_attack_settings, pool):
    def build_attack(**changes):
        settings = make_attack_settings(modality="image", steps=1, cfsa={"tau": None, "steps": 1}, **changes)
        return Attack(clip, settings, pool)

    return build_attack


@pytest.mark.parametrize("order", [(3, 1, 2), (1, 2, 3, 4, 6, 5)], ids=["uneven", "more jobs than shards"])
def test_write_part_produces_same_shards_as_single_job(make_attack, tmp_path, order):
    expected = write_shards(make_attack(), SEVEN_PAIRS, tmp_path / "single", 2)
    assert write_part(make_attack(), SEVEN_PAIRS, tmp_path / "parts", 2, (order[0], len(order))) is None
    with pytest.raises(VlarmorError, match="unfinished"):
        ShardSet(tmp_path / "parts")
    *_, merged = (
        write_part(make_attack(), SEVEN_PAIRS, tmp_path / "parts", 2, (part_number, len(order)))
        for part_number in order[1:]
    )
    assert merged.digest == expected.digest and (merged.directory / "README.md").exists()


def test_write_part_reuses_gate_calibrated_by_first_part(make_attack, tmp_path, monkeypatch):
    write_part(first_attack := make_attack(), SEVEN_PAIRS, tmp_path, 2, (1, 2))
    monkeypatch.setattr(Attack, "_calibrate_tau", None)
    assert write_part(make_attack(), SEVEN_PAIRS, tmp_path, 2, (2, 2)).manifest.cfsa == first_attack.cfsa


def test_write_part_rejects_changed_config_before_any_shard_exists(make_attack, tmp_path):
    write_part(make_attack(), SEVEN_PAIRS, tmp_path, 9, (2, 2))
    for attack, part, message in [(make_attack(seed=1), (1, 2), "seed was 0"), (make_attack(), (1, 1), "parts was 2")]:
        with pytest.raises(VlarmorError, match=message):
            write_part(attack, SEVEN_PAIRS, tmp_path, 9, part)


def test_lock_output_directory_is_exclusive_per_part(tmp_path):
    with lock_output_directory(tmp_path, {}, 1), lock_output_directory(tmp_path, {}, 2):
        raises_lock_error = pytest.raises(VlarmorError, match="in use")
        with raises_lock_error, lock_output_directory(tmp_path, {}, 2):
            pass


@pytest.mark.parametrize("max_batch_size", [2, 0])
def test_write_shards_reduces_batch_size_on_out_of_memory(make_attack, tmp_path, monkeypatch, max_batch_size):
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path / "cache"))
    attack = make_attack()
    # The surrogate is a copy of the model if attacks run in bf16.
    original_embed_images = attack.surrogate.embed_images

    def embed_images(pixels, layers):
        if pixels.requires_grad and len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError
        return original_embed_images(pixels, layers)

    monkeypatch.setattr(attack.surrogate, "embed_images", embed_images)
    if max_batch_size:
        assert [sample.key for sample in write_shards(attack, SEVEN_PAIRS, tmp_path / "shards", 9)] == SEVEN_PAIRS.keys
    else:
        with pytest.raises(VlarmorError, match="one image does not fit"):
            write_shards(attack, SEVEN_PAIRS, tmp_path / "shards", 9)
