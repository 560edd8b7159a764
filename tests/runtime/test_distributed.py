import pytest

from vlarmor.runtime.distributed import get_distributed_state
from vlarmor.runtime.errors import VlarmorError


def test_get_distributed_state_rejects_world_size_mismatch(monkeypatch):
    get_distributed_state()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(VlarmorError, match="2 processes were launched"):
        get_distributed_state()
