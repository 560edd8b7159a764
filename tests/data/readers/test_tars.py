import pickle

import pytest

from vlarmor.runtime.errors import VlarmorError


@pytest.mark.parametrize("pattern", ["", "*.tar", "{00..01}.tar"])
def test_read_tar_keeps_equal_keys_of_different_shards_distinct(
    read_path, read_contents, write_tar, write_parquet, tmp_path, pattern
):
    write_tar(tmp_path / "00.tar", ("k.jpg", "1"), ("k.json", '{"caption": "No"}'), ("k.txt", "A cat"))
    write_tar(tmp_path / "01.tar", ("k.json", '{"caption": "A dog"}'), ("k.jpg", "2"))
    write_parquet(tmp_path / "00.parquet", url=["only the download log"])
    assert read_contents(read_path(tmp_path / pattern)) == {
        "00.tar/k.jpg": (b"1", ["A cat"]),
        "01.tar/k.jpg": (b"2", ["A dog"]),
    }


def test_read_tar_keeps_repeated_key_distinct(read_path, read_contents, write_tar, tmp_path):
    write_tar(tmp_path / "s", ("k.jpg", "1"), ("k.txt", "A cat"), ("k.jpg", "2"), ("k.txt", "A dog"))
    assert list(read_contents(read_path(tmp_path / "s")).values()) == [(b"1", ["A cat"]), (b"2", ["A dog"])]


def test_read_tar_does_not_load_images_into_memory(read_path, write_tar, tmp_path):
    write_tar(tmp_path / "s.tar", ("k.jpg", "x" * 100_000), ("k.txt", "A cat"))
    pairs = read_path(tmp_path / "s.tar")
    assert len(pickle.dumps(pairs)) < 2000
    assert str(pairs.images[0]) == f"{tmp_path / 's.tar'}: k.jpg"


@pytest.mark.parametrize("size", [0, 100, 2048, 2100, 2561, 4096])
def test_read_tar_rejects_truncated_file(read_path, write_tar, tmp_path, size):
    path = tmp_path / "s.tar"
    write_tar(path, ("a.jpg", "11"), ("a.txt", "A cat"), ("b.jpg", "22"), ("b.txt", "A dog"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(VlarmorError, match=r"s\.tar: corrupt or truncated"):
        read_path(path)
