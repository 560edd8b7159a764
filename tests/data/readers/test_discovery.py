import pytest

from vlarmor.runtime.errors import VlarmorError


def test_find_record_sources_reports_file_missing_from_brace_pattern(read_path, write_tar, tmp_path):
    write_tar(tmp_path / "0.tar", ("k.jpg", "1"), ("k.txt", "A cat"))
    with pytest.raises(VlarmorError, match=r"1\.tar: no such file"):
        read_path(tmp_path / "{0..1}.tar")


def test_find_record_sources_rejects_pipe_command(read_path):
    with pytest.raises(VlarmorError, match="never run"):
        read_path("pipe:true")


def test_find_record_sources_infers_splits_from_file_names(read_path, read_contents, write_parquet, tmp_path):
    for split in "train", "test":
        write_parquet(tmp_path / f"{split}-00000-of-00001.parquet", image=[split.encode()], text=[split])
    assert list(read_contents(read_path(tmp_path, split="test")).values()) == [(b"test", ["test"])]


PETS = {"a.jpg": ["A cat, asleep.", "Un café 猫"], "b.jpg": ["A dog"]}
ROWS = [(name, caption) for name, captions in PETS.items() for caption in captions]


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


LAYOUTS = {
    "albef test": [{"image": name, "caption": captions} for name, captions in PETS.items()],
    "albef train": [{"image": name, "caption": caption + " ", "image_id": 7} for name, caption in ROWS],
    "karpathy": {
        "dataset": "pets",
        "images": [
            {"filename": name, "sentences": [{"raw": caption, "tokens": []} for caption in captions]}
            for name, captions in PETS.items()
        ],
    },
    "coco": {
        "licenses": [{"id": 1}],
        "images": [{"file_name": name, "id": ord(name[0])} for name in PETS],
        "annotations": [{"image_id": ord(name[0]), "caption": caption} for name, caption in ROWS],
    },
    "mapping": PETS,
    "json lines": format_rows('{{"file_name": "{}", "text": "{}"}}'),
    "tokens": format_rows("{}#0\t{}"),
    "tokens from a spreadsheet": format_rows('"{}#0";"{}"'),
    "csv": "image,caption\n" + format_rows('{},"{}"'),
    "unquoted commas": "image,caption\n" + format_rows("{},{}"),
    "space before quote": "image, caption\n" + format_rows('{}, "{}"'),
    "pipes": "image_name| comment_number| comment\n" + format_rows("{}| 0| {}"),
    "open_clip": "filepath\ttitle\n" + format_rows("./{}\t{}"),
    "no header": format_rows("{}\t{}"),
    "json cell": 'raw,filename\n"[""A cat, asleep."", ""Un café 猫""]",a.jpg\n"[""A dog""]",b.jpg\n',
    "pandas cell": "image;captions\na.jpg;['A cat, asleep.', 'Un café 猫']\nb.jpg;['A dog']\n",
    "numpy cell": "image;captions\na.jpg;['A cat, asleep.' 'Un café 猫']\nb.jpg;['A dog']\n",
    "numbered columns": "image;caption_1;caption_2\na.jpg;A cat, asleep.;Un café 猫\nb.jpg;A dog;\n",
    "spreadsheet": "\ufeffMy pets, 2024;;\r\n;;\r\nCaption ; File Name;\r\n" + format_rows("{1};{0};\r\n;;\r"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_pairs_detects_every_layout_from_content(get_captions_by_name, read_annotations, layout):
    pairs = read_annotations(LAYOUTS[layout])
    assert get_captions_by_name(pairs) == PETS
    assert not pairs.skipped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("[]", "contains no records"),
        ('[{"image": "a.jpg",\n"caption": "A', "not valid JSON.*line 2"),
        ("image,caption\n", "contains no image with a caption"),
        ("image,caption\na.jpg,\n", "1 skipped, first .*notes:2: empty caption"),
        ({"train": [{"image": "a.jpg"}], "test": [{"image": "b.jpg"}]}, "one list of records.*'train', 'test'"),
        ('// pets\n[{"image": "a.jpg", "caption": "A cat"}]', "notes:2: JSON starts here"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_read_pairs_rejects_file_without_pairs(read_annotations, content, message):
    with pytest.raises(VlarmorError, match=message):
        read_annotations(content)
