import pytest
import torch
from tiny_models import FAMILIES

from vlarmor.models import load_model
from vlarmor.runtime.errors import VlarmorError


@pytest.mark.parametrize("family", FAMILIES)
def test_load_model_returns_frozen_named_model(family, get_model_spec):
    model = load_model(get_model_spec(family), "cpu")
    assert "/" not in model.name and model.name.endswith(get_model_spec(family).rpartition("/")[2])
    assert model.to_frozen(torch.float32) is model
    assert not any(module.training for module in model.modules())


def test_load_model_rejects_unknown_exported_family(tmp_path):
    (tmp_path / "vlarmor.json").write_text('{"format_version": 1, "family": "python"}')
    with pytest.raises(VlarmorError, match="unknown family 'python'"):
        load_model(str(tmp_path))
