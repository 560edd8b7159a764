from contextlib import nullcontext

import pytest

from vlarmor.data.loading import load_pairs
from vlarmor.runtime.errors import VlarmorError


@pytest.mark.parametrize(
    "captions",
    [
        {"train/1.txt": "A cat", "test/1.txt": "A dog"},
        {
            "train/metadata.csv": "file_name,text\n1.jpg,A cat",
            "test/metadata.jsonl": '{"file_name": "1.jpg", "text": "A dog"}',
        },
    ],
)
def test_subdirectory_names_define_splits(read_path, read_contents, write_files, tmp_path, captions):
    write_files(tmp_path, {"train/1.jpg": "1", "test/1.jpg": "2", **captions})
    assert read_path(tmp_path).names == ["test/1.jpg", "train/1.jpg"]
    assert read_contents(read_path(tmp_path, split="train")) == {"train/1.jpg": (b"1", ["A cat"])}


def test_select_data_set_suggests_annotation_file(read_path, write_files, tmp_path):
    write_files(tmp_path, {"a.jpg": "1", "captions.csv": "image,caption\na.jpg,A cat"})
    with pytest.raises(VlarmorError, match=r"specify its path \(captions.csv\)"):
        read_path(tmp_path)


def test_nested_split_directories_are_not_mixed(read_path, write_files, tmp_path):
    write_files(
        tmp_path, {f"data/{split}/a.{suffix}": split for split in ("train2017", "test") for suffix in ("jpg", "txt")}
    )
    assert read_path(tmp_path, split="train").names == ["data/train2017/a.jpg"]
    with pytest.raises(VlarmorError, match="has the splits test, train"):
        load_pairs(tmp_path)


def test_select_data_set_requires_layout_for_two_data_sets(read_path, write_files, write_tar, tmp_path):
    write_files(tmp_path, {"a.jpg": "1", "a.txt": "A cat", "old/notes.md": ""})
    write_tar(tmp_path / "old" / "backup.tar", ("k.jpg", "2"), ("k.txt", "A dog"))
    with pytest.raises(VlarmorError, match=r"a\.jpg \(layout=sidecars\) and old/backup\.tar \(layout=tar\)"):
        read_path(tmp_path)
    assert [read_path(tmp_path, layout=layout).captions for layout in ("sidecars", "tar")] == [["A cat"], ["A dog"]]


@pytest.mark.parametrize(("second_directory", "is_ambiguous"), [("part-1", False), ("old", True)])
def test_select_data_set_merges_only_numbered_tar_directories(
    read_path, write_tar, tmp_path, second_directory, is_ambiguous
):
    for name in ("part-0", second_directory):
        (tmp_path / name).mkdir()
        write_tar(tmp_path / name / "0.tar", ("k.jpg", "1"), ("k.txt", name))
    with pytest.raises(VlarmorError, match="more than one data set") if is_ambiguous else nullcontext():
        assert len(read_path(tmp_path)) == 2
