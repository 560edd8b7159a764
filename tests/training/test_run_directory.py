"""The output directory of a training run, exercised through `harden_model`."""

import pytest

from support import find_changed_tensors, make_train_settings
from vlarmor.defense import harden_model
from vlarmor.models import load_model
from vlarmor.runtime.errors import VlarmorError


def test_train_and_export_rejects_directory_with_foreign_files(clip, shards, tmp_path):
    (tmp_path / "thesis.txt").write_text("user data")
    with pytest.raises(VlarmorError, match="already holds other files"):
        harden_model(clip, [shards], tmp_path, make_train_settings())


def test_train_and_export_accepts_symlink_to_empty_directory(clip, shards, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    hardened = load_model(harden_model(clip, [shards], tmp_path / "link", make_train_settings()))
    assert find_changed_tensors(clip, hardened)
