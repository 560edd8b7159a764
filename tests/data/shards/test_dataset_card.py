"""The usage instructions in the dataset card work with third-party libraries."""

import re

import numpy as np


def test_card_example_reads_shards(shards, monkeypatch):
    card, namespace = (shards.directory / "README.md").read_text(), {}
    assert "| Attack | sam-aet-fast |" in card and "8/255 per pixel and 1 word" in card
    monkeypatch.chdir(shards.directory)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace)
    assert namespace["caption"] == shards[-1].adversarial_captions[0]


def test_hugging_face_datasets_reads_shards(shards, tmp_path):
    import datasets

    rows = datasets.load_dataset(str(shards.directory), split="train", cache_dir=str(tmp_path))
    for row, sample in zip(rows, shards, strict=True):
        assert np.array_equal(row["png"], sample.adversarial.permute(1, 2, 0))
        assert (row["txt"], row["json"]["captions"]) == (sample.adversarial_captions[0], sample.captions)
