import pytest

from support import find_changed_tensors, write_tower_pair
from vlarmor.models import load_model
from vlarmor.models.adapters.dual_encoder import build_towers
from vlarmor.models.adapters.encoders import ImageTower
from vlarmor.models.settings import TowerSettings
from vlarmor.training.contrastive import train_contrastive
from vlarmor.training.settings import ContrastiveSettings


@pytest.mark.parametrize("frozen", [("image", "text"), ("image",), ()])
def test_train_contrastive_reduces_loss_and_keeps_frozen_towers(pool, tmp_path, frozen, monkeypatch):
    tower_settings = TowerSettings(**write_tower_pair(tmp_path), fusion_layers=1, dropout=0)
    initial, model = build_towers(tower_settings), build_towers(tower_settings)
    batch_sizes, forward = [], ImageTower.forward

    def record_batch_size(self, pixels, *args):
        batch_sizes.append(len(pixels))
        return forward(self, pixels, *args)

    monkeypatch.setattr(ImageTower, "forward", record_batch_size)
    monkeypatch.setattr("vlarmor.models.export._verify_export", lambda *_: None)  # It also calls the tower.
    settings = ContrastiveSettings(epochs=15, batch_size=24, lr=3e-3, frozen=frozen)
    train_contrastive(model, pool, tmp_path / "model", settings, "fp32")
    assert sum(batch_sizes) <= 24 if "image" in frozen else sum(batch_sizes) == 15 * 24
    trained = load_model(str(tmp_path / "model"))
    changed_towers = {key.split("_tower")[0] for key in find_changed_tensors(initial, trained) if "_tower" in key}
    assert changed_towers == {"image", "text"} - set(frozen)
    assert trained.record["losses"][-1]["contrastive"] < trained.record["losses"][0]["contrastive"]
