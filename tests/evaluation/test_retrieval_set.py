"""True matches depend on the content of images and captions, not on their indices."""

import pytest

from support import write_annotations
from vlarmor.data.word_spans import normalize_caption
from vlarmor.demo.dataset import load_scenes
from vlarmor.workflow import evaluate, generate

SCENES = load_scenes("test").take_first(3)


def get_clean_recalls(results):
    return [row.clean_recall for row in results.rows if row.k == 1]


@pytest.fixture
def single_caption_pairs(make_pairs):
    """Three scenes, with one copy of the image per caption."""
    return make_pairs(*((index, [caption]) for index in range(3) for caption in SCENES.get_captions(index)))


def test_images_with_equal_caption_are_all_true_matches(color_histogram_spec, make_pairs, tmp_path):
    pairs = make_pairs(*((index, SCENES.get_captions(index)[:1]) for index in [0, 1, 2] * 2))
    data = write_annotations(tmp_path / "data", pairs)
    for index in range(3, 6):  # Change the bytes but not the pixels.
        (path := tmp_path / "data" / f"{index}.png").write_bytes(path.read_bytes() + b"0")
    results = evaluate(color_histogram_spec, generate(color_histogram_spec, data, tmp_path / "shards", "none"))
    assert get_clean_recalls(results) == [100, 100] and results.rows[0].images == 6
    assert any("3 repeated captions were merged" in note for note in results.notes)


def test_image_copies_are_merged_on_loading(color_histogram_spec, single_caption_pairs, tmp_path):
    data = write_annotations(tmp_path / "data", single_caption_pairs)
    shards = generate(color_histogram_spec, data, tmp_path / "shards", "none")
    assert [sample.captions for sample in shards] == [SCENES.get_captions(index) for index in range(3)]
    results = evaluate(color_histogram_spec, shards)
    assert get_clean_recalls(results) == [100, 100] and "12 identical copies of images" in results.notes[0]


def test_image_copies_in_existing_shards_count_as_one_image(color_histogram_spec, single_caption_pairs, tmp_path):
    results = evaluate(color_histogram_spec, generate(color_histogram_spec, single_caption_pairs, tmp_path, "none"))
    assert get_clean_recalls(results) == [100, 100] and results.trials[0].merged_image_count == 12


@pytest.mark.parametrize("pair", [("C++ book", "C book"), ("C# book", "C book"), ("-5 degrees", "5 degrees")])
def test_normalize_caption_preserves_symbols(pair):
    assert normalize_caption(pair[0]) != normalize_caption(pair[1])


def test_normalize_caption_ignores_case_and_punctuation():
    assert normalize_caption("A red-brown dog .") == normalize_caption("a red brown dog")
