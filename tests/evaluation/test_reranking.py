import copy

import pytest
import torch

from vlarmor.attacks import Attack
from vlarmor.data.images import open_image
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.models import load_model


@pytest.mark.parametrize("depth", [3, 128])
def test_reranking_matches_pairwise_reference(albef, make_attack_settings, depth, monkeypatch):
    monkeypatch.setattr("vlarmor.evaluation.ranking._MAX_SCORES_PER_BLOCK", 100)
    model = copy.deepcopy(albef)
    model.rerank_depth = depth
    pairs = load_scenes("test").take_first(6)
    image = model.encode_images(model.preprocess.canvas(map(open_image, pairs.images)))
    text = model.encode_texts(pairs.captions)
    cosines = image.embedding @ text.embedding.T
    logits = torch.tensor([[model.fuse(image[[i]], text[[j]]).match_logits[0, 1] for j in range(30)] for i in range(6)])
    is_match = torch.arange(6)[:, None] == torch.tensor(pairs.caption_to_image)

    def compute_expected(cosines, logits, is_match):
        for order, scores, matches in zip(cosines.argsort(descending=True).tolist(), logits, is_match, strict=True):
            reranked = sorted(order[:depth], key=lambda index, scores=scores: -scores[index]) + order[depth:]
            yield matches[reranked].tolist().index(True)

    clean, _ = split_clean_and_adversarial(Attack(model, make_attack_settings("none"))(pairs))
    ranks = RetrievalEvaluator(model).rank_set(clean)
    assert ranks.tr == list(compute_expected(cosines, logits, is_match))
    assert ranks.ir == list(compute_expected(cosines.T, logits.T, is_match.T))


def test_reranking_shortlists_each_class_label_once(albef, make_attack_settings, make_pairs):
    labeled_pairs = make_pairs(*((index, [["a dog", "a cat"][index % 2]]) for index in range(6)))
    clean, _ = split_clean_and_adversarial(Attack(albef, make_attack_settings("none"))(labeled_pairs))
    depth_2_model = copy.deepcopy(albef)
    depth_2_model.rerank_depth = 2
    assert RetrievalEvaluator(depth_2_model).rank_set(clean).tr == RetrievalEvaluator(albef).rank_set(clean).tr
    assert max(RetrievalEvaluator(albef).rank_set(clean).tr) == 1


@pytest.mark.parametrize("family", ["albef", "blip"])
def test_get_rerank_depth_is_256_for_mscoco_sized_gallery(get_model_spec, family):
    assert [load_model(get_model_spec(family)).get_rerank_depth(count) for count in (1000, 5000)] == [128, 256]
    assert load_model(get_model_spec("albef").replace("albef:", "lavis:")).get_rerank_depth(5000) == 128
