import pytest
from tiny_models import build_bag_of_bytes

from vlarmor.models import export_model
from vlarmor.runtime.errors import VlarmorError


def test_export_model_rejects_existing_directory(tmp_path):
    with pytest.raises(VlarmorError, match="already exists"):
        export_model(build_bag_of_bytes(), tmp_path, {})


def test_export_model_leaves_no_files_on_failure(tmp_path):
    model = build_bag_of_bytes()

    def fail_with_disk_full(directory):
        (directory / "partial").touch()
        raise OSError(28, "No space left on device")

    model.export = fail_with_disk_full
    with pytest.raises(VlarmorError, match="out: No space left"):
        export_model(model, tmp_path / "out", {})
    assert not list(tmp_path.iterdir())
