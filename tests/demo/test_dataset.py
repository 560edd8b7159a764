from vlarmor.data.leakage import refuse_overlap
from vlarmor.demo.dataset import load_scenes


def test_load_scenes_returns_five_globally_unique_captions_per_scene():
    all_scenes = load_scenes(None)
    assert len(set(all_scenes.captions)) == 5 * len(all_scenes) == 5 * len(set(all_scenes.names))
    assert len(all_scenes) == sum(len(load_scenes(split)) for split in ("train", "val", "test"))


def test_train_and_test_splits_share_no_image():
    train, test = load_scenes("train").take_first(500), load_scenes("test")
    refuse_overlap(train, test)
    assert not {image.read() for image in train.images} & {image.read() for image in test.images}
