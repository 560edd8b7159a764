import math

import pytest
import torch

from vlarmor.data.images import open_image
from vlarmor.training.losses import PairLabels, info_nce_loss, itm_loss

CPU = torch.device("cpu")


def test_positive_mask_includes_all_captions_of_an_image_and_their_duplicates():
    labels = PairLabels.from_captions("ab", [["one", "Two!"], ["two", "three"]], ["one", "two", "THREE", "four"], CPU)
    assert labels.compute_positive_mask().int().tolist() == [[1, 1, 0, 0], [0, 1, 1, 0]]


def test_info_nce_loss_uses_unmatched_caption_as_negative_only():
    image, text = torch.eye(2), torch.tensor([[1.0, 0], [0, 1], [1, 0]])
    loss = info_nce_loss(image, text, PairLabels.from_captions("ab", ["x", "y"], "xyz", CPU), 100.0)
    assert float(loss) == pytest.approx(math.log(2) / 4)


def test_info_nce_loss_equals_clip_loss_with_one_caption_per_image():
    image, text = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
    logits, target = 3 * image @ text.T, torch.arange(4)
    expected = sum(torch.nn.functional.cross_entropy(matrix, target) for matrix in (logits, logits.T)) / 2
    labels = PairLabels.from_captions("abcd", [["w"], ["x"], ["y"], ["z"]], "wxyz", CPU)
    torch.testing.assert_close(info_nce_loss(image, text, labels, torch.tensor(3.0)), expected)


def test_info_nce_loss_does_not_use_captions_of_the_same_image_as_negatives():
    image = torch.eye(2)
    labels = PairLabels.from_captions("ab", [["w", "x"], ["y", "z"]], "wxyz", CPU)
    loss = info_nce_loss(image, image.repeat_interleave(2, 0), labels, torch.tensor(100.0))
    assert float(loss) == pytest.approx(math.log(2) / 2)


@pytest.mark.parametrize(("image_count", "positive_count"), [(4, 4), (1, 3)])
def test_itm_loss_samples_one_positive_and_two_negatives_per_image(
    albef, pairs, image_count, positive_count, monkeypatch
):
    batch, targets = pairs.take_first(image_count), []
    image = albef.encode_images(albef.preprocess.canvas(map(open_image, batch.images)))
    positive_captions = [batch.get_captions(index) for index in range(image_count)]
    labels = PairLabels.from_captions(batch.keys, positive_captions, batch.captions, CPU)
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda logits, target: targets.extend(target.tolist()))
    itm_loss(albef, image, albef.encode_texts(batch.captions), labels.compute_positive_mask(), 10.0)
    assert (len(targets), sum(targets)) == (3 * image_count, positive_count)
