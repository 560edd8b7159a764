from types import SimpleNamespace

import pytest

from vlarmor.runtime.errors import VlarmorError
from vlarmor.runtime.files import atomic_write


def test_atomic_write_keeps_only_previous_file_after_failure(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_write(tmp_path / "file") as temporary_path:
        temporary_path.write_text("incomplete")
        raise OSError("disk full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_atomic_write_reports_full_disk_for_any_exception(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(VlarmorError, match="file: the disk is full"), atomic_write(tmp_path / "file"):
        raise RuntimeError("unexpected pos 704 vs 598")
