import pytest

from vlarmor.models import load_model
from vlarmor.runtime.errors import VlarmorError


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "is a web page"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(500), "is truncated"),
        (b"some notes", "checkpoint"),
    ],
)
def test_load_model_reports_invalid_checkpoint_file(tmp_path, content, message):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(VlarmorError, match=f"weights.pth: .*{message}"):
        load_model(f"tcl:{tmp_path / 'weights.pth'}")
