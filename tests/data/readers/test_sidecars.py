def test_read_sidecars_pairs_images_with_text_file_lines(read_path, read_contents, write_files, tmp_path):
    files = {"x/a.1.JPG": "1", "x/a.1.txt": "\ufeffA cat\r\n\r\nA pet\r\n", "y/a.1.png": "2", "y/a.1.png.txt": "A dog"}
    write_files(tmp_path, files | {"uncaptioned.jpg": "3", "orphan.txt": "A hen", "x/._a.1.JPG": ""})
    pairs = read_path(tmp_path)
    assert read_contents(pairs) == {"x/a.1.JPG": (b"1", ["A cat", "A pet"]), "y/a.1.png": (b"2", ["A dog"])}
    assert [record.place for record in pairs.skipped] == [
        str(tmp_path / "uncaptioned.jpg"),
        str(tmp_path / "orphan.txt"),
    ]


def test_read_sidecars_takes_split_and_multiline_caption_from_json(read_path, write_tar, tmp_path):
    fields = '{"split": "test", "caption": "A dog\\nruns"}'
    write_tar(
        tmp_path / "train.tar",
        ("a.jpg", "1"),
        ("a.txt", "A cat"),
        ("b.jpg", "2"),
        ("b.txt", "A dog\nruns"),
        ("b.json", fields),
    )
    assert [read_path(tmp_path, split=split).captions for split in ("train", "test")] == [["A cat"], ["A dog\nruns"]]
