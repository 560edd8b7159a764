import pytest

from vlarmor.runtime.errors import VlarmorError


def test_aggregate_records_does_not_open_shards_after_limit(read_path, write_tar, tmp_path):
    write_tar(tmp_path / "0.tar", ("k.jpg", "1"), ("k.txt", "A cat"))
    (tmp_path / "1.tar").write_bytes(b"corrupt")
    assert read_path(tmp_path, limit=1).names == ["0.tar/k.jpg"]


def test_aggregate_records_prefers_split_column_to_file_name(read_path, write_files, write_parquet, tmp_path):
    write_files(tmp_path, {"train.csv": "image,caption,split\na.png,A cat,train\nb.png,A dog,test"})
    write_parquet(tmp_path / "test-0.parquet", image=[b"1", b"2"], text=["A cat", "A dog"], split=["train", "test"])
    for pattern in ("*.csv", "*.parquet"):
        assert [read_path(tmp_path / pattern, split=split).captions for split in ("train", "test")] == [
            ["A cat"],
            ["A dog"],
        ]


def test_aggregate_records_opens_only_first_shard_of_excluded_split(read_path, write_tar, tmp_path):
    for name in ("test-0", "train-0"):
        write_tar(tmp_path / f"{name}.tar", ("k.jpg", "1"), ("k.txt", name))
    (tmp_path / "train-1.tar").write_bytes(b"corrupt")
    assert read_path(tmp_path, split="test").captions == ["test-0"]


def test_aggregate_records_rejects_overlong_caption_unless_skip_broken(read_annotations):
    content = f"image,caption\na.jpg,{'x' * 2000}\nb.jpg,{'x' * 200_000}\n"
    with pytest.raises(VlarmorError, match="notes:3: caption of 200,000 characters, over the limit of 2,000"):
        read_annotations(content)
    pairs = read_annotations(content, skip_broken=True)
    assert (pairs.names, len(pairs.skipped)) == (["a.jpg"], 1)


CSV_WITH_SPLITS = "image,caption,split\na.jpg,A,test\nb.jpg,B,Train\nc.jpg,C,restval\nd.jpg,,test\nb.jpg,B2,train\n"


def test_train_split_includes_restval_and_ignores_errors_in_other_splits(read_annotations):
    pairs = read_annotations(CSV_WITH_SPLITS, split="train")
    assert (pairs.names, pairs.skipped) == (["b.jpg", "c.jpg"], [])


def test_limit_applies_after_split_and_keeps_later_captions(get_captions_by_name, read_annotations):
    assert get_captions_by_name(read_annotations(CSV_WITH_SPLITS, split="train", limit=1)) == {"b.jpg": ["B", "B2"]}


def test_aggregate_records_lists_known_splits_for_unknown_split(read_annotations):
    with pytest.raises(VlarmorError, match="no split 'val'; it has restval, test, train"):
        read_annotations(CSV_WITH_SPLITS, split="val")
    with pytest.raises(VlarmorError, match="it has no splits"):
        read_annotations({"a.jpg": ["A cat"]}, split="test")
