import shutil
from pathlib import Path

import pytest

from vlarmor.attacks import Attack, write_shards
from vlarmor.demo.dataset import load_scenes


@pytest.fixture(scope="session")
def source_pairs():
    return load_scenes("test").take_first(7)


@pytest.fixture(scope="session")
def attack(albef, make_attack_settings, pool):
    return Attack(albef, make_attack_settings(), pool)


@pytest.fixture(scope="session")
def shard_set(attack, source_pairs, tmp_path_factory):
    """`source_pairs` in shards of 3, 3 and 1 samples. Tests must not modify the files."""
    return write_shards(attack, source_pairs, tmp_path_factory.mktemp("shards"), 3)


@pytest.fixture
def shard_directory(shard_set, tmp_path):
    """A modifiable copy of `shard_set`, in a directory whose name has URL and shell metacharacters."""
    return Path(shutil.copytree(shard_set.directory, tmp_path / "odd name #1?;"))
