import pytest

from vlarmor.runtime.errors import VlarmorError
from vlarmor.runtime.output_directory import lock_output_directory


def test_lock_output_directory_rejects_concurrent_run(tmp_path):
    with (
        lock_output_directory(tmp_path, {}),
        pytest.raises(VlarmorError, match="in use by another run"),
        lock_output_directory(tmp_path, {}),
    ):
        pass


def test_lock_output_directory_rejects_unrelated_files(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(VlarmorError, match="already holds other files"), lock_output_directory(tmp_path, {}):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_lock_output_directory_rejects_changed_config_only_after_outputs_exist(tmp_path):
    with lock_output_directory(tmp_path, {"train": {"lr": 1}}):
        pass
    with lock_output_directory(tmp_path, {"train": {"lr": 2}}):
        (tmp_path / "output").touch()
    with (
        pytest.raises(VlarmorError, match=r"train\.lr was 2 and is now 3"),
        lock_output_directory(tmp_path, {"train": {"lr": 3}}),
    ):
        pass
